{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], a BM x BN tile for each workgroup.
   Both operands pass through workgroup memory, BK of K at a time, while the next step is being
   fetched. A thread keeps TM x TN results in registers. `slices` copies of the thread grid
   share each BK, and are summed at the end. With `flip`, the tile of `a` is kept transposed.
   With `half`, each lane holds two neighbours along K as f16. A step's products are summed so,
   and the steps in f32.
   Sizes below count vectors. #}
{% from "parts/matmul.wgsl" import tile_position with context %}
{% from "parts/tiles.wgsl" import each_vector, registers, multiply_add %}
{% set TX, TY, columns, pair = BN // TN, BM // TM, TN // 4, 2 if half else 1 %}
{% set plane, lanes, block = TX * TY, [TX, TY] | max, 4 if flip else 1 %}
{% set threads, depth, width = plane * slices, BK // 4 // pair, BN // 4 %}
{% set turns = depth // slices %}
{# Each operand's first line of the tile, and the lines that it has for one place along K. #}
{% set first_line = {"a": 0, "b": BM // lanes} %}
{% set lines = {"a": BM // block // lanes, "b": -(-width // lanes)} %}
{% set staged = first_line.b + 4 * lines.b %}
{% set summed = TM * plane // lanes // turns if slices > 1 else 0 %}
{% set sums = "totals" if half else "tile" %}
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
{% macro a_at(p) %}k + tile_column * {{ 4 * pair }}u + {{ 4 * p }}u{% endmacro %}
{% macro b_at(p) %}k + tile_row * {{ pair }}u + {{ p }}u{% endmacro %}
{% macro fetch(start) %}
      let k = {{ start }};
  {% call(i) each_vector(BM // block, depth, threads) %}
    {% for r in range(block) %}{% for p in range(pair) %}
      next_a{{ r + p }}_{{ i }} = fetch_a(batch, min(top + tile_row * {{ block }}u + {{ r }}u, last_row), {{ "min(%s, (end - 1u) / 4u * 4u)" % a_at(p) if ragged else a_at(p) }});
    {% endfor %}{% endfor %}
  {% endcall %}
  {% call(i) each_vector(4 * depth, width, threads) %}
    {% for p in range(pair) %}
      next_b{{ p }}_{{ i }} = fetch_b(batch, {{ "min(%s, end - 1u)" % b_at(p) if ragged else b_at(p) }}, min(left + tile_column * 4u, last_column));
    {% endfor %}
  {% endcall %}
{% endmacro %}
{% macro finished(name, part, i, k) %}
  {%- set value = "finish_%s(next_%s%d_%d)" % (name, name, part, i) %}
  {{- "select(vec4f(), %s, %s < end)" % (value, k) if ragged else value }}
{%- endmacro %}
{% macro halves(low, high) %}mat2x4(vec4<f16>({{ low }}), vec4<f16>({{ high }})){% endmacro %}
{% macro stash() %}
  {% call(i) each_vector(BM // block, depth, threads) %}
    {% for r in range(block) %}{% for p in range(pair) %}
      let v{{ r + p }} = {{ finished("a", r + p, i, a_at(p)) }};
    {% endfor %}{% endfor %}
    {% for e in range(4 if flip else 0) %}
      {{ written("a", "tile_row", "tile_column", "%du" % e) }} = vec4f(v0[{{ e }}], v1[{{ e }}], v2[{{ e }}], v3[{{ e }}]);
    {% else %}
      {{ written("a", "tile_row", "tile_column", "0u") }} = {{ halves("v0", "v1") if half else "v0" }};
    {% endfor %}
  {% endcall %}
  {% call(i) each_vector(4 * depth, width, threads) %}
    {% for p in range(pair) %}
      let v{{ p }} = {{ finished("b", p, i, b_at(p)) }};
    {% endfor %}
      {{ written("b", "tile_column", "tile_row / 4u", "tile_row % 4u") }} = {{ halves("vec4(v0.x, v1.x, v0.y, v1.y)", "vec4(v0.z, v1.z, v0.w, v1.w)") if half else "v0" }};
  {% endcall %}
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
{{ tile_position(BM, BN) }}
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
  // Rows and columns past the edge repeat the last ones, and store the same results again. With
  // no branch around each store, the loads of an epilogue overlap.
  let last_row = {{ M }} - 1u;
  let last_column = ({{ N }} - 1u) / 4u * 4u;
{% for r in range(TM) %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
{% macro declare_fetched() %}
  {% for part in range(block * pair) %}
{{ registers("next_a%d_" % part, "Fetched_a", BM // block, depth, threads) }}
  {% endfor %}
  {% for part in range(pair) %}
{{ registers("next_b%d_" % part, "Fetched_b", 4 * depth, width, threads) }}
  {% endfor %}
{% endmacro %}

  var k = start;
{{ declare_fetched() }}
  if (k < end) {
{{ fetch("start") }}
  }
{% if eager %}
  while (k < end) {
{{ stash() }}
    k += {{ BK }}u;
    let next = min(k, start + (end - start - 1u) / {{ BK }}u * {{ BK }}u);
    {
{{ fetch("next") }}
    }
    workgroupBarrier();
{% else %}
  {# The branch keeps the loads ahead of the products. Nothing fetched outlives a step, as the
     driver would keep two copies of it. #}
{{ stash() }}
  while (k < end) {
    workgroupBarrier();
    k += {{ BK }}u;
    let next = k;
{{ declare_fetched() }}
    if (k < end) {
{{ fetch("next") }}
    }
{% endif %}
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
      {# Serpentine order: consecutive multiply-adds share an operand, so the register cache hits. #}
      {% for n in range(TN) %}
      {% for r in range(TM) | sort(reverse=n is odd) %}sum{{ r }}_{{ n // 4 }}[{{ n % 4 }}] = fma(rows{{ e }}_{{ r // 4 }}[{{ r % 4 }}], columns{{ e }}_{{ n // 4 }}[{{ n % 4 }}], sum{{ r }}_{{ n // 4 }}[{{ n % 4 }}]); {% endfor +%}
      {% endfor %}
    {% else %}
      {% for r in range(TM) %}{% for c in range(columns) %}
        {% for part in ("low", "high") if half %}
      {{ part }}{{ r }}_{{ c }} = fma(row{{ r }}[{{ e // 2 }}].{{ "zwzw" if e % 2 else "xyxy" }}, columns{{ e }}_{{ c }}[{{ loop.index0 }}], {{ part }}{{ r }}_{{ c }});
        {% else %}
{{ multiply_add(["sum%d_%d" % (r, c)], "row%d[%d]" % (r, e), ["columns%d_%d" % (e, c)]) }}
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
{% if not eager %}
    if (k < end) {
{{ stash() }}
    }
{% endif %}
  }
  {{ "workgroupBarrier();" if not eager and slices > 1 }}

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
