{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N], a BM x BN tile for each workgroup.
   Both operands pass through workgroup memory, BK of K at a time, while the next are fetched.
   A thread keeps TM x TN results in registers. `slices` copies of the thread grid share each BK,
   and are summed at the end; `splits` workgroups may share K too. Sizes below count vectors. #}
{% set TX, TY, columns = BN // TN, BM // TM, TN // 4 %}
{% set plane = TX * TY %}
{% set threads, depth, width = plane * slices, BK // 4, BN // 4 %}
{# The odd pitch keeps neighbouring rows of `a` in different banks. #}
{% set pitch = depth + 1 %}
{% set b_at = BM * pitch %}
{% set stage = b_at + BK * width %}
{% set a_loads, b_loads = -(-BM * depth // threads), -(-BK * width // threads) %}
{% set V = "vec4<f16>" if half else "vec4f" %}
var<workgroup> tile: array<{{ V }}, {{ [stages * stage, TM * threads if slices > 1 else 0] | max }}>;

{% macro fetch() %}
  {% for i in range(a_loads) %}
    next_a{{ i }} = {{ V }}();
    if ({{ "k + a_k < end" if ragged else "true" }}{{ " && a_row + %du < %du" % (i * threads // depth, BM) if (i + 1) * threads > BM * depth }}) {
      next_a{{ i }} = {{ V }}(load_a(batch, min(top + a_row + {{ i * threads // depth }}u, {{ M }} - 1u), k + a_k));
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
    {{ "if (a_row + %du < %du)" % (i * threads // depth, BM) if (i + 1) * threads > BM * depth }} { tile[base + (a_row + {{ i * threads // depth }}u) * {{ pitch }}u + thread % {{ depth }}u] = next_a{{ i }}; }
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
  let a_row = thread / {{ depth }}u;
  let a_k = thread % {{ depth }}u * 4u;
  let b_k = thread / {{ width }}u;
  // Rows and columns past the edge repeat the last ones; their results are not stored.
  let b_column = min(left + thread % {{ width }}u * 4u, ({{ N }} - 1u) / 4u * 4u);
{% for r in range(TM) %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  {% for i in range(a_loads) %}var next_a{{ i }} = {{ V }}(); {% endfor +%}
  {% for i in range(b_loads) %}var next_b{{ i }} = {{ V }}(); {% endfor +%}

  var base = 0u;
  if (k < end) {
{{ fetch() }}
  }
  while (k < end) {
{{ stash() }}
    workgroupBarrier();
    k += {{ BK }}u;
    if (k < end) {
{{ fetch() }}
    }
    let a_at = base + ty * {{ pitch }}u + slice;
    let b_at = base + {{ b_at }}u + slice * {{ 4 * width }}u + tx;
{% set sum = "part" if half else "sum" %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}var part{{ r }}_{{ c }} = {{ V }}(); {% endfor +%}
{% endfor %}
{% for q in range(0, depth, slices) %}
    {
  {% for r in range(TM) %}
      let a{{ r }} = tile[a_at + {{ r * TY * pitch + q }}u];
  {% endfor %}
  {% for e in range(4) %}
    {% for c in range(columns) %}
      let b{{ e }}_{{ c }} = tile[b_at + {{ (4 * q + e) * width + c * TX }}u];
    {% endfor %}
    {% for r in range(TM) %}
      {% for c in range(columns) %}{{ sum }}{{ r }}_{{ c }} = fma({{ V }}(a{{ r }}[{{ e }}]), b{{ e }}_{{ c }}, {{ sum }}{{ r }}_{{ c }}); {% endfor +%}
    {% endfor %}
  {% endfor %}
    }
{% endfor %}
{% for r in range(TM if half else 0) %}
    {% for c in range(columns) %}sum{{ r }}_{{ c }} += vec4f(part{{ r }}_{{ c }}); {% endfor +%}
{% endfor %}
{% if stages == 2 %}
    base = {{ stage }}u - base;
{% else %}
    workgroupBarrier();
{% endif %}
  }

{% for c in range(columns) %}
  {
    let column = left + (tx + {{ c * TX }}u) * 4u;
  {% if slices == 1 %}
    {% for r in range(TM) %}
    if (top + ty + {{ r * TY }}u < {{ M }} && column < {{ N }}) { store_y(layer, top + ty + {{ r * TY }}u, column, sum{{ r }}_{{ c }}); }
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
      let row = top + ty + r * {{ TY }}u;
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
