{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], a BM x BN tile for each workgroup.
   Both operands pass through workgroup memory, BK of K at a time, while the next step is being
   fetched. A thread keeps TM x TN results in registers. `slices` copies of the thread grid
   share each BK, and are summed at the end. With `flip`, the tile of `a` is kept transposed.
   With `half`, a step's products are summed in f16, and the steps in f32.
   Sizes below count vectors. #}
{% set TX, TY, columns = BN // TN, BM // TM, TN // 4 %}
{% set plane = TX * TY %}
{% set threads, depth, width = plane * slices, BK // 4, BN // 4 %}
{# The odd pitch keeps neighbouring rows of `a` in different banks. #}
{% set pitch = (BM // 4 if flip else depth) + 1 %}
{% set b_at = (BK if flip else BM) * pitch %}
{% set block = 4 if flip else 1 %}
{% set a_rows, b_rows = threads // depth * block, threads // width %}
{% set a_loads, b_loads = -(-BM // a_rows), -(-BK // b_rows) %}
{% set V = "vec4<f16>" if half else "vec4f" %}
{% set sums = "totals" if half else "tile" %}
{{ "enable f16;" if half }}
var<workgroup> tile: array<{{ V }}, {{ [b_at + BK * width, TM * threads if slices > 1 and not half else 0] | max }}>;
{% if half and slices > 1 %}
var<workgroup> totals: array<vec4f, {{ TM * threads }}>;
{% endif %}

{# Each is a thread's row within the tile, for an expression or a number. #}
{% macro row_of(r) %}(ty + {{ r }} / {{ block }}u * {{ TY }}u) * {{ block }}u + {{ r }} % {{ block }}u{% endmacro %}
{% macro inside(k, row, count, first, rows) %}{{ k ~ " < end" if ragged else "true" }}{{ " && %s + %du < %du" % (row, first, count) if first + rows > count }}{% endmacro %}
{% macro fetch() %}
    if (k < end) {
  {% for i in range(a_loads * block) %}
    {% set first = i // block * a_rows %}
      if ({{ inside("k + a_k", "a_row", BM, first, a_rows) }}) { next_a{{ i }} = fetch_a(batch, min(top + a_row + {{ first + i % block }}u, {{ M }} - 1u), k + a_k); }
  {% endfor %}
  {% for i in range(b_loads) %}
      if ({{ inside("k + b_k + %du" % (i * b_rows), "b_k", BK, i * b_rows, b_rows) }}) { next_b{{ i }} = fetch_b(batch, k + b_k + {{ i * b_rows }}u, b_column); }
  {% endfor %}
    }
{% endmacro %}
{% macro finished(name, held, k) %}{{ V }}({{ "select(vec4f(), finish_%s(%s), %s < end)" % (name, held, k) if ragged else "finish_%s(%s)" % (name, held) }}){% endmacro %}
{% macro stash() %}
  {% for i in range(a_loads) %}
    {{ "if (a_row + %du < %du)" % (i * a_rows, BM) if (i + 1) * a_rows > BM }} {
    {% for r in range(block) %}
      let row{{ r }} = {{ finished("a", "next_a%d" % (i * block + r), "k + a_k") }};
    {% endfor %}
    {% for e in range(4 if flip else 0) %}
      tile[(a_k + {{ e }}u) * {{ pitch }}u + (a_row + {{ i * a_rows }}u) / 4u] = {{ V }}(row0[{{ e }}], row1[{{ e }}], row2[{{ e }}], row3[{{ e }}]);
    {% else %}
      tile[(a_row + {{ i * a_rows }}u) * {{ pitch }}u + a_k / 4u] = row0;
    {% endfor %}
    }
  {% endfor %}
  {% for i in range(b_loads) %}
    {{ "if (b_k + %du < %du)" % (i * b_rows, BK) if (i + 1) * b_rows > BK }} { tile[{{ b_at + i * threads }}u + thread] = {{ finished("b", "next_b%d" % i, "k + b_k + %du" % (i * b_rows)) }}; }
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
  let a_k = thread % {{ depth }}u * 4u;
  let b_k = thread / {{ width }}u;
  // Rows and columns past the edge repeat the last ones, and store the same results again. With
  // no branch around each store, the loads of an epilogue overlap.
  let last_row = {{ M }} - 1u;
  let last_column = ({{ N }} - 1u) / 4u * 4u;
  let b_column = min(left + thread % {{ width }}u * 4u, last_column);
{% for r in range(TM) %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  {% for i in range(a_loads * block) %}var next_a{{ i }} = Held_a(); {% endfor +%}
  {% for i in range(b_loads) %}var next_b{{ i }} = Held_b(); {% endfor +%}
  let a_at = {{ "ty + slice * %du" % (4 * pitch) if flip else "ty * %du + slice" % pitch }};
  let b_at = {{ b_at }}u + slice * {{ 4 * width }}u + tx;

  var k = start;
{{ fetch() }}
  while (k < end) {
{{ stash() }}
    workgroupBarrier();
    k += {{ BK }}u;
{{ fetch() }}
{% set sum = "part" if half else "sum" %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}var part{{ r }}_{{ c }} = {{ V }}(); {% endfor +%}
{% endfor %}
{% for q in range(0, depth, slices) %}
    {
  {% for r in range(0 if flip else TM) %}
      let row{{ r }} = tile[a_at + {{ r * TY * pitch + q }}u];
  {% endfor %}
  {% for e in range(4) %}
    {% for g in range(TM // 4 if flip else 0) %}
      let rows{{ e }}_{{ g }} = tile[a_at + {{ (4 * q + e) * pitch + g * TY }}u];
    {% endfor %}
    {% for c in range(columns) %}
      let columns{{ e }}_{{ c }} = tile[b_at + {{ (4 * q + e) * width + c * TX }}u];
    {% endfor %}
    {% for r in range(TM) %}
      {% set a = "rows%d_%d[%d]" % (e, r // 4, r % 4) if flip else "row%d[%d]" % (r, e) %}
      {% for c in range(columns) %}{{ sum }}{{ r }}_{{ c }} = fma({{ V }}({{ a }}), columns{{ e }}_{{ c }}, {{ sum }}{{ r }}_{{ c }}); {% endfor +%}
    {% endfor %}
  {% endfor %}
    }
{% endfor %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}sum{{ r }}_{{ c }} += vec4f(part{{ r }}_{{ c }}); {% endfor +%}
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
    {{ sums }}[{{ r * threads }}u + thread] = sum{{ r }}_{{ c }};
    {% endfor %}
    workgroupBarrier();
    for (var r = slice; r < {{ TM }}u; r += {{ slices }}u) {
      let row = min(top + {{ row_of("r") }}, last_row);
      let at = r % {{ TM }}u * {{ threads }}u + cell;
      var sum = {% for z in range(slices) %}{{ " + " if z }}{{ sums }}[at + {{ z * plane }}u]{% endfor %};
    {% if half %}
      if (!is_finite4(sum)) { sum = exactly(batch, row, column, start, end); }
    {% endif %}
      store_y(layer, row, column, sum);
    }
  {% endif %}
  }
{% endfor %}
}
