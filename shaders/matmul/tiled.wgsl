{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], a BM x BN tile for each workgroup.
   Both operands pass through workgroup memory, BK of K at a time, while the next step is being
   fetched. A thread keeps TM x TN results in registers. `slices` copies of the thread grid
   share each BK, and are summed at the end. With `flip`, the tile of `a` is kept transposed.
   With `half`, each lane holds two neighbours along K as f16. A step's products are summed so,
   and the steps in f32.
   Sizes below count vectors. #}
{% set TX, TY, columns, pair = BN // TN, BM // TM, TN // 4, 2 if half else 1 %}
{% set plane, lanes, block = TX * TY, [TX, TY] | max, 4 if flip else 1 %}
{% set threads, depth, width = plane * slices, BK // 4 // pair, BN // 4 %}
{% set turns, eager = depth // slices, half and TM > 4 %}
{% set a_rows, b_rows = threads // depth * block, threads // width %}
{% set a_loads, b_loads = -(-BM // a_rows), -(-4 * depth // b_rows) %}
{# Each operand's first line of the tile, and the lines that it has for one place along K. #}
{% set first_line = {"a": 0, "b": BM // lanes} %}
{% set lines = {"a": BM // block // lanes, "b": -(-width // lanes)} %}
{% set staged = first_line.b + 4 * lines.b %}
{% set summed = TM * plane // lanes // turns if slices > 1 else 0 %}
{% set sums = "totals" if half else "tile" %}
{{ "enable f16;" if half }}
{# Every index that is not a constant is clamped, at two instructions each time. So whatever differs
   between threads has dims of its own. The spare lanes keep a line's neighbours in other banks. #}
var<workgroup> tile: array<array<array<array<{{ "mat2x4<f16>" if half else "vec4f" }}, {{ lanes + (2 if depth == 4 else 1) }}>, {{ slices }}>, {{ turns }}>, {{ staged if half else [staged, summed] | max }}>;
{% if half and summed %}
var<workgroup> totals: array<array<array<array<vec4f, {{ lanes }}>, {{ slices }}>, {{ turns }}>, {{ summed }}>;
{% endif %}

{# Row or vector `x` of an operand, at lane `e` of vector `k` along K. All three are code. #}
{% macro written(name, x, k, e) %}tile[{{ first_line[name] }}u + {{ e }} * {{ lines[name] }}u + {{ x }} / {{ lanes }}u][{{ k }} / {{ slices }}u][{{ k }} % {{ slices }}u][{{ x }} % {{ lanes }}u]{% endmacro %}
{# The same in numbers, for `x` past the thread's first, in its slice's `turn`. #}
{% macro read(name, x, turn, e) %}tile[{{ first_line[name] + e * lines[name] + x // lanes }}][{{ turn }}][slice][{{ "ty" if name == "a" else "tx" }} + {{ x % lanes }}u]{% endmacro %}
{% macro share(r, slice) %}{{ sums }}[({{ r }} * {{ plane // lanes }}u + cell / {{ lanes }}u) / {{ turns }}u][({{ r }} * {{ plane // lanes }}u + cell / {{ lanes }}u) % {{ turns }}u][{{ slice }}][cell % {{ lanes }}u]{% endmacro %}
{# Each is a thread's row within the tile, for an expression or a number. #}
{% macro row_of(r) %}(ty + {{ r }} / {{ block }}u * {{ TY }}u) * {{ block }}u + {{ r }} % {{ block }}u{% endmacro %}
{% macro guard(place, first, each, count) %}{{ "if (%s + %du < %du)" % (place, first, count) if first + each > count }}{% endmacro %}
{% macro a_at(p) %}k + a_k * {{ 4 * pair }}u + {{ 4 * p }}u{% endmacro %}
{% macro b_at(i, p) %}k + b_k * {{ pair }}u + {{ i * b_rows * pair + p }}u{% endmacro %}
{% macro fetch(start) %}
      let k = {{ start }};
  {% for i in range(a_loads * block) %}
    {% set first = i // block * a_rows %}
      {{ guard("a_row", first, a_rows, BM) }} {
    {% for p in range(pair) %}
        next_a{{ i }}_{{ p }} = fetch_a(batch, min(top + a_row + {{ first + i % block }}u, last_row), {{ "min(%s, (end - 1u) / 4u * 4u)" % a_at(p) if ragged else a_at(p) }});
    {% endfor %}
      }
  {% endfor %}
  {% for i in range(b_loads) %}
      {{ guard("b_k", i * b_rows, b_rows, 4 * depth) }} {
    {% for p in range(pair) %}
        next_b{{ i }}_{{ p }} = fetch_b(batch, {{ "min(%s, end - 1u)" % b_at(i, p) if ragged else b_at(i, p) }}, b_column);
    {% endfor %}
      }
  {% endfor %}
{% endmacro %}
{% macro finished(name, i, p, k) %}
  {%- set value = "finish_%s(next_%s%d_%d)" % (name, name, i, p) %}
  {{- "select(vec4f(), %s, %s < end)" % (value, k) if ragged else value }}
{%- endmacro %}
{% macro halves(low, high) %}mat2x4(vec4<f16>({{ low }}), vec4<f16>({{ high }})){% endmacro %}
{% macro stash() %}
  {% for i in range(a_loads) %}
    {{ guard("a_row", i * a_rows, a_rows, BM) }} {
      let x = (a_row + {{ i * a_rows }}u) / {{ block }}u;
    {% for r in range(block) %}{% for p in range(pair) %}
      let v{{ r + p }} = {{ finished("a", i * block + r, p, a_at(p)) }};
    {% endfor %}{% endfor %}
    {% for e in range(4 if flip else 0) %}
      {{ written("a", "x", "a_k", "%du" % e) }} = vec4f(v0[{{ e }}], v1[{{ e }}], v2[{{ e }}], v3[{{ e }}]);
    {% else %}
      {{ written("a", "x", "a_k", "0u") }} = {{ halves("v0", "v1") if half else "v0" }};
    {% endfor %}
    }
  {% endfor %}
  {% for i in range(b_loads) %}
    {{ guard("b_k", i * b_rows, b_rows, 4 * depth) }} {
      let at = b_k + {{ i * b_rows }}u;
    {% for p in range(pair) %}
      let v{{ p }} = {{ finished("b", i, p, b_at(i, p)) }};
    {% endfor %}
      {{ written("b", "b_x", "at / 4u", "at % 4u") }} = {{ halves("vec4(v0.x, v1.x, v0.y, v1.y)", "vec4(v0.z, v1.z, v0.w, v1.w)") if half else "v0" }};
    }
  {% endfor %}
{% endmacro %}
{% if half %}

// An f16 sum that overflows stays infinite or NaN, so only those results are computed again.
fn is_finite4(sum: vec4f) -> bool { return all((bitcast<vec4u>(sum) & vec4u(0x7f800000u)) != vec4u(0x7f800000u)); }
fn exactly(batch: u32, row: u32, column: u32, start: u32, end: u32) -> vec4f {
  var sum = vec4f();
  for (var k = start; k < end; k++) {
    sum += finish_a(fetch_a(batch, row, k / 4u * 4u))[k % 4u] * finish_b(fetch_b(batch, k, column));
  }
  return sum;
}
{% endif %}

fn body(group: u32, thread: u32) {
  let left = group % {{ tiles_n }} * {{ BN }}u;
  let top = group / {{ tiles_n }} % {{ tiles_m }} * {{ BM }}u;
  let layer = group / {{ tiles_n }} / {{ tiles_m }};
  let batch = layer % {{ batches }};
  let start = layer / {{ batches }} * {{ chunk }};
  let end = min(start + {{ chunk }}, {{ K }});

  let slice = thread / {{ plane }}u;
  let cell = thread % {{ plane }}u;
{% if TX > 8 and TY % 4 == 0 %}
  // Each 32 threads form an 8 x 4 patch, which reads the fewest distinct words.
  let tx = cell % 8u + cell / 32u % {{ TX // 8 }}u * 8u;
  let ty = cell / 8u % 4u + cell / {{ 4 * TX }}u * 4u;
{% else %}
  let tx = cell % {{ TX }}u;
  let ty = cell / {{ TX }}u;
{% endif %}
  let a_row = thread / {{ depth }}u * {{ block }}u;
  let a_k = thread % {{ depth }}u;
  let b_k = thread / {{ width }}u;
  let b_x = thread % {{ width }}u;
  // Rows and columns past the edge repeat the last ones, and store the same results again. With
  // no branch around each store, the loads of an epilogue overlap.
  let last_row = {{ M }} - 1u;
  let last_column = ({{ N }} - 1u) / 4u * 4u;
  let b_column = min(left + b_x * 4u, last_column);
{% for r in range(TM) %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
{% for p in range(pair) %}
  {% for i in range(a_loads * block) %}var next_a{{ i }}_{{ p }} = Held_a(); {% endfor +%}
  {% for i in range(b_loads) %}var next_b{{ i }}_{{ p }} = Held_b(); {% endfor +%}
{% endfor %}

  var k = start;
  if (k < end) {
{{ fetch("start") }}
  }
  while (k < end) {
{{ stash() }}
    workgroupBarrier();
    k += {{ BK }}u;
    {# A branch keeps the fetch early. Packed products gain more from having none. #}
    let next = {{ "min(k, end - %du)" % BK if eager and not ragged else "k" }};
    {{ "if (k < end)" if not eager }} {
{{ fetch("next") }}
    }
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}var low{{ r }}_{{ c }} = vec4<f16>(); var high{{ r }}_{{ c }} = vec4<f16>(); {% endfor +%}
{% endfor %}
{% for turn in range(turns) %}
    {
  {% for r in range(0 if flip else TM) %}
      let row{{ r }} = {{ read("a", r * TY, turn, 0) }};
  {% endfor %}
  {% for e in range(4) %}
    {% for g in range(TM // 4 if flip else 0) %}
      let rows{{ e }}_{{ g }} = {{ read("a", g * TY, turn, e) }};
    {% endfor %}
    {% for c in range(columns) %}
      let columns{{ e }}_{{ c }} = {{ read("b", c * TX, turn, e) }};
    {% endfor %}
    {% if flip %}
      {# Going to and fro, each product shares a register with the one before. #}
      {% for n in range(TN) %}
      {% for r in range(TM) | sort(reverse=n is odd) %}sum{{ r }}_{{ n // 4 }}[{{ n % 4 }}] = fma(rows{{ e }}_{{ r // 4 }}[{{ r % 4 }}], columns{{ e }}_{{ n // 4 }}[{{ n % 4 }}], sum{{ r }}_{{ n // 4 }}[{{ n % 4 }}]); {% endfor +%}
      {% endfor %}
    {% else %}
      {% for r in range(TM) %}{% for c in range(columns) %}
        {% for part in ("low", "high") if half %}
      {{ part }}{{ r }}_{{ c }} = fma(row{{ r }}[{{ e // 2 }}].{{ "zwzw" if e % 2 else "xyxy" }}, columns{{ e }}_{{ c }}[{{ loop.index0 }}], {{ part }}{{ r }}_{{ c }});
        {% else %}
      sum{{ r }}_{{ c }} = fma(vec4f(row{{ r }}[{{ e }}]), columns{{ e }}_{{ c }}, sum{{ r }}_{{ c }});
        {% endfor %}
      {% endfor %}{% endfor %}
    {% endif %}
  {% endfor %}
    }
{% endfor %}
{% for r in range(TM if half else 0) %}
  {% for c in range(columns) %}
    sum{{ r }}_{{ c }} += vec4f(vec4(low{{ r }}_{{ c }}.xz, high{{ r }}_{{ c }}.xz)) + vec4f(vec4(low{{ r }}_{{ c }}.yw, high{{ r }}_{{ c }}.yw));
  {% endfor %}
{% endfor %}
    workgroupBarrier();
  }

{% for c in range(columns) %}
  {
    let column = min(left + (tx + {{ c * TX }}u) * 4u, last_column);
  {% if slices == 1 %}
    {% for r in range(TM) %}
    store_y(layer, min(top + {{ row_of("%du" % r) }}, last_row), column, sum{{ r }}_{{ c }});
    {% endfor %}
    {% if half %}
    if (!is_finite4({% for r in range(TM) %}{{ " + " if r }}sum{{ r }}_{{ c }}{% endfor %})) {
      for (var r = 0u; r < {{ TM }}u; r++) {
        let row = top + {{ row_of("r") }};
        store_y(layer, min(row, last_row), column, exactly(batch, min(row, last_row), column, start, end));
      }
    }
    {% endif %}
  {% else %}
    {{ "workgroupBarrier();" if c }}
    {% for r in range(TM) %}
    {{ share("%du" % r, "slice") }} = sum{{ r }}_{{ c }};
    {% endfor %}
    workgroupBarrier();
    {% for first in range(0, TM, slices) %}
    {{ guard("slice", first, slices, TM) }} {
      let r = slice + {{ first }}u;
      let row = min(top + {{ row_of("r") }}, last_row);
      var sum = {% for z in range(slices) %}{{ " + " if z }}{{ share("r", z) }}{% endfor %};
    {% if half %}
      if (!is_finite4(sum)) { sum = exactly(batch, row, column, start, end); }
    {% endif %}
      store_y(layer, row, column, sum);
    }
    {% endfor %}
  {% endif %}
  }
{% endfor %}
}
