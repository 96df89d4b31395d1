{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], a BM x BN tile for each workgroup.
   Both operands pass through workgroup memory, BK of K at a time, while the next are fetched.
   A thread keeps TM x TN results in registers. `slices` copies of the thread grid share each BK,
   and are summed at the end; `splits` workgroups may share K too. Sizes below count vectors. #}
{% set TX, TY, columns = BN // TN, BM // TM, TN // 4 %}
{% set plane = TX * TY %}
{% set threads, depth, width = plane * slices, BK // 4, BN // 4 %}
{# The odd pitch keeps neighbouring rows of `a` in different banks. #}
{% set pitch = (BM // 4 if flip else depth) + 1 %}
{% set b_at = (BK if flip else BM) * pitch %}
{% set stage = b_at + BK * width %}
{% set block = 4 if flip else 1 %}
{% set a_rows = threads // depth * block %}
{% set a_loads, b_loads = -(-BM // a_rows), -(-BK * width // threads) %}
{{ "enable f16;" if half }}
{% set V = "vec4<f16>" if half else "vec4f" %}
var<workgroup> tile: array<{{ V }}, {{ [stages * stage, TM * threads if slices > 1 else 0] | max }}>;

{% macro fetch() %}
  {% for i in range(a_loads * block) %}
    {% set row = i // block * a_rows + i % block %}
    next_a{{ i }} = {{ V }}();
    if ({{ "k + a_k < end" if ragged else "true" }}{{ " && a_row + %du < %du" % (row, BM) if (i // block + 1) * a_rows > BM }}) {
      next_a{{ i }} = {{ V }}(load_a(batch, min(top + a_row + {{ row }}u, {{ M }} - 1u), k + a_k));
    }
  {% endfor %}
  {% for i in range(b_loads) %}
    next_b{{ i }} = {{ V }}();
    if ({{ "k + b_k + %du < end" % (i * threads // width) if ragged else "true" }}{{ " && b_k + %du < %du" % (i * threads // width, BK) if (i + 1) * threads > BK * width }}) {
      next_b{{ i }} = {{ V }}(load_b(batch, k + b_k + {{ i * threads // width }}u, b_column));
    }
  {% endfor %}
{% endmacro %}
{% macro stash() %}
  {% for i in range(a_loads) %}
    {{ "if (a_row + %du < %du)" % (i * a_rows, BM) if (i + 1) * a_rows > BM }} {
    {% for e in range(4 if flip else 0) %}
      tile[base + (a_k + {{ e }}u) * {{ pitch }}u + (a_row + {{ i * a_rows }}u) / 4u] = {{ V }}({% for r in range(4) %}next_a{{ 4 * i + r }}[{{ e }}], {% endfor %});
    {% else %}
      tile[base + (a_row + {{ i * a_rows }}u) * {{ pitch }}u + thread % {{ depth }}u] = next_a{{ i }};
    {% endfor %}
    }
  {% endfor %}
  {% for i in range(b_loads) %}
    {{ "if (thread + %du < %du)" % (i * threads, BK * width) if (i + 1) * threads > BK * width }} { tile[base + {{ b_at + i * threads }}u + thread] = next_b{{ i }}; }
  {% endfor %}
{% endmacro %}

fn body(group: u32, thread: u32) {
  let left = group % {{ tiles_n }} * {{ BN }}u;
  let top = group / {{ tiles_n }} % {{ tiles_m }} * {{ BM }}u;
  let layer = group / {{ tiles_n }} / {{ tiles_m }};
  let batch = layer % {{ batches }};
  var k = layer / {{ batches }} * {{ chunk }};
  let end = min(k + {{ chunk }}, {{ K }});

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
  // Rows and columns past the edge repeat the last ones; their results are not stored.
  let b_column = min(left + thread % {{ width }}u * 4u, ({{ N }} - 1u) / 4u * 4u);
{% for r in range(TM) %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  {% for i in range(a_loads * block) %}var next_a{{ i }} = {{ V }}(); {% endfor +%}
  {% for i in range(b_loads) %}var next_b{{ i }} = {{ V }}(); {% endfor +%}

  var turn = 0u;
  if (k < end) {
{{ fetch() }}
  }
  while (k < end) {
    let base = turn % {{ stages }}u * {{ stage }}u;
    turn++;
{{ stash() }}
    workgroupBarrier();
    k += {{ BK }}u;
    if (k < end) {
{{ fetch() }}
    }
    let a_at = base + {{ "ty + slice * %du" % (4 * pitch) if flip else "ty * %du + slice" % pitch }};
    let b_at = base + {{ b_at }}u + slice * {{ 4 * width }}u + tx;
{% set sum = "part" if half else "sum" %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}var part{{ r }}_{{ c }} = {{ V }}(); {% endfor +%}
{% endfor %}
{% for q in range(0, depth, slices) %}
    {
  {% for r in range(0 if flip else TM) %}
      let a{{ r }} = tile[a_at + {{ r * TY * pitch + q }}u];
  {% endfor %}
  {% for e in range(4) %}
    {% for g in range(TM // 4 if flip else 0) %}
      let a{{ e }}_{{ g }} = tile[a_at + {{ (4 * q + e) * pitch + g * TY }}u];
    {% endfor %}
    {% for c in range(columns) %}
      let b{{ e }}_{{ c }} = tile[b_at + {{ (4 * q + e) * width + c * TX }}u];
    {% endfor %}
    {% for r in range(TM) %}
      {% for c in range(columns) %}{{ sum }}{{ r }}_{{ c }} = fma({{ V }}({{ "a%d_%d[%d]" % (e, r // 4, r % 4) if flip else "a%d[%d]" % (r, e) }}), b{{ e }}_{{ c }}, {{ sum }}{{ r }}_{{ c }}); {% endfor +%}
    {% endfor %}
  {% endfor %}
    }
{% endfor %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}sum{{ r }}_{{ c }} += vec4f(part{{ r }}_{{ c }}); {% endfor +%}
{% endfor %}
{% if stages == 1 %}
    workgroupBarrier();
{% endif %}
  }

{% for c in range(columns) %}
  {
    let column = left + (tx + {{ c * TX }}u) * 4u;
  {% if slices == 1 %}
    {% for r in range(TM) %}
    if (top + ty * {{ block }}u + {{ r // block * TY * block + r % block }}u < {{ M }} && column < {{ N }}) { store_y(layer, top + ty * {{ block }}u + {{ r // block * TY * block + r % block }}u, column, sum{{ r }}_{{ c }}); }
    {% endfor %}
  {% else %}
    workgroupBarrier();
    {% for r in range(TM) %}
    tile[{{ r * threads }}u + thread] = sum{{ r }}_{{ c }};
    {% endfor %}
    workgroupBarrier();
    {% for first in range(0, TM, slices) %}
    {
      let r = slice + {{ first }}u;
      let row = top + (ty + r / {{ block }}u * {{ TY }}u) * {{ block }}u + r % {{ block }}u;
      if (r < {{ TM }}u && row < {{ M }} && column < {{ N }}) {
        let at = r * {{ threads }}u + cell;
        store_y(layer, row, column, {% for z in range(slices) %}{{ " + " if z }}tile[at + {{ z * plane }}u]{% endfor %});
      }
    }
    {% endfor %}
  {% endif %}
  }
{% endfor %}
}
