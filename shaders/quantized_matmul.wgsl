{# Many rows of x, as `quantized_rows.wgsl` leaves them, times quantized weights [rows, K].
   A workgroup takes BM rows of x and BN of the weights, KB blocks of K at a time, and a thread
   TM by 8 of those. With `coarse`, both are int8, and a block is 8 packed dot products. #}
{% from "quantized_parts.wgsl" import levels, gate_function with context %}
{% set TX, TY, W = BN // 8, BM // TM, bits // 4 %}
{% set threads, V, T = TX * TY, 2 if coarse else 8, "vec4u" if coarse else "vec4f" %}
{% set a_count, b_count, scale_count = KB * V * BM, KB * BN, KB * BM if coarse else 0 %}
var<workgroup> a_tile: array<{{ T }}, {{ a_count }}>;
var<workgroup> b_tile: array<{{ T }}, {{ V * b_count }}>;
{% if coarse %}
var<workgroup> a_scales: array<f32, {{ scale_count }}>;
var<workgroup> b_scales: array<f32, {{ b_count }}>;
{% endif %}
{{ gate_function(gate) if gate }}
{# Runs `caller` on this thread's share of `count` items. #}
{% macro each(count) %}
  {% for i in range(0, count, threads) %}
    {{ "if (thread < %du)" % (count - i) if i + threads > count }} {
      let item = thread + {{ i }}u;
{{ caller(loop.index0) }}
    }
  {% endfor %}
{% endmacro %}
{# Blocks and rows past the end repeat the last ones. #}
{% macro fetch() %}
  {% call(i) each(a_count) %}
      next_a{{ i }} = bitcast<{{ T }}>(load_rows(min({{ V }}u * first + item / {{ BM }}u, {{ V }}u * {{ blocks }} - 1u), min(top + item % {{ BM }}u, {{ M }} - 1u), 0u));
  {% endcall %}
  {% call(i) each(scale_count) %}
      next_a_scale{{ i }} = load_row_scales(min(first + item / {{ BM }}u, {{ blocks }} - 1u), min(top + item % {{ BM }}u, {{ M }} - 1u));
  {% endcall %}
  {% call(i) each(b_count) %}
      // A thread's 8 columns lie TX apart in the tile, so that neighbours read different banks.
      let place = item / {{ KB }}u;
      let row = min(left + place % {{ TX }}u * 8u + place / {{ TX }}u, {{ rows }} - 1u);
      let block = min(first + item % {{ KB }}u, {{ blocks }} - 1u);
    {% for w in range(W) %}
      next_b{{ i }}_{{ w }} = bitcast<vec4u>(load_codes(row, block * {{ 4 * W }}u + {{ 4 * w }}u));
    {% endfor %}
      next_b_scale{{ i }} = fetch_scales(block / {{ group_blocks }}, row);
  {% endcall %}
{% endmacro %}

fn body(group: u32, thread: u32) {
  let top = group % {{ tiles_m }} * {{ BM }}u;
  let left = group / {{ tiles_m }} * {{ BN }}u;
{% if TX > 8 %}
  // Each 32 threads form an 8 x 4 patch, which reads the fewest distinct words.
  let tx = thread % 8u + thread / 32u % {{ TX // 8 }}u * 8u;
  let ty = thread / 8u % 4u + thread / {{ 4 * TX }}u * 4u;
{% else %}
  let tx = thread % {{ TX }}u;
  let ty = thread / {{ TX }}u;
{% endif %}
{% for r in range(TM) %}
  {% for c in range(8) %}var sum{{ r }}_{{ c }} = 0.0; {% endfor +%}
{% endfor %}
  {% for i in range(0, a_count, threads) %}var next_a{{ loop.index0 }} = {{ T }}(); {% endfor +%}
  {% for i in range(0, scale_count, threads) %}var next_a_scale{{ loop.index0 }} = 0.0; {% endfor +%}
{% for i in range(-(-b_count // threads)) %}
  {% for w in range(W) %}var next_b{{ i }}_{{ w }} = vec4u(); {% endfor %}var next_b_scale{{ i }} = Held_scales();
{% endfor %}

  var first = 0u;
{{ fetch() }}
  while (first < {{ blocks }}) {
{% call(i) each(a_count) %}
      a_tile[item] = next_a{{ i }};
{% endcall %}
{% call(i) each(scale_count) %}
      a_scales[item] = select(0.0, next_a_scale{{ i }}, first + item / {{ BM }}u < {{ blocks }});
{% endcall %}
{% call(i) each(b_count) %}
      let at = item % {{ KB }}u * {{ V * BN }}u + item / {{ KB }}u;
      let scale = finish_scales(next_b_scale{{ i }});
  {% if coarse %}
      b_tile[at] = ((next_b{{ i }}_0 << vec4u(4u)) & vec4u(0xf0f0f0f0u)) ^ vec4u(0x80808080u);
      b_tile[at + {{ BN }}u] = (next_b{{ i }}_0 & vec4u(0xf0f0f0f0u)) ^ vec4u(0x80808080u);
      b_scales[item % {{ KB }}u * {{ BN }}u + item / {{ KB }}u] = scale;
  {% else %}
    {% for j in range(8) %}
      b_tile[at + {{ j * BN }}u] = {{ levels("next_b%d_" % i, j) }} * scale;
    {% endfor %}
  {% endif %}
{% endcall %}
    workgroupBarrier();
    first += {{ KB }}u;
{{ fetch() }}
{% if coarse %}
  {% for block in range(KB) %}
    {
    {% for r in range(TM) %}
      let low{{ r }} = a_tile[{{ 2 * block * BM + r * TY }}u + ty];
      let high{{ r }} = a_tile[{{ (2 * block + 1) * BM + r * TY }}u + ty];
      let scale{{ r }} = a_scales[{{ block * BM + r * TY }}u + ty];
    {% endfor %}
    {% for c in range(8) %}
      {
        let low = b_tile[{{ 2 * block * BN + c * TX }}u + tx];
        let high = b_tile[{{ (2 * block + 1) * BN + c * TX }}u + tx];
        let scale = b_scales[{{ block * BN + c * TX }}u + tx];
      {% for r in range(TM) %}
        {# Added to the bits of 1.5 * 2^23, the sum is a float with no conversion. #}
        let dots{{ r }} = 0x4b400000{% for half in ("low", "high") %}{% for e in range(4) %} + dot4I8Packed({{ half }}{{ r }}[{{ e }}], {{ half }}[{{ e }}]){% endfor %}{% endfor %};
        sum{{ r }}_{{ c }} = fma(fma(bitcast<f32>(dots{{ r }}), scale, scale * -12582912.0), scale{{ r }}, sum{{ r }}_{{ c }});
      {% endfor %}
      }
    {% endfor %}
    }
  {% endfor %}
{% else %}
    for (var j = 0u; j < 8u; j += 2u) {
  {% for u in range(2) %}
      {
    {% for r in range(TM) %}
        let a{{ r }} = a_tile[j * {{ BM }}u + {{ u * BM + r * TY }}u + ty];
    {% endfor %}
    {% for c in range(8) %}
        let b{{ c }} = b_tile[j * {{ BN }}u + {{ u * BN + c * TX }}u + tx];
      {% for e in range(4) %}
        {% for r in range(TM) %}sum{{ r }}_{{ c }} = fma(a{{ r }}[{{ e }}], b{{ c }}[{{ e }}], sum{{ r }}_{{ c }}); {% endfor +%}
      {% endfor %}
    {% endfor %}
      }
  {% endfor %}
    }
{% endif %}
    workgroupBarrier();
  }

  let column = left + 8u * tx;
{% for r in range(TM) %}
  if (top + ty + {{ r * TY }}u < {{ M }} && column < {{ rows }}) {
    let low = vec4f(sum{{ r }}_0, sum{{ r }}_1, sum{{ r }}_2, sum{{ r }}_3);
    let high = vec4f(sum{{ r }}_4, sum{{ r }}_5, sum{{ r }}_6, sum{{ r }}_7);
  {% if gate %}
    store_y(top + ty + {{ r * TY }}u, column / 2u, through_gate(low, high));
  {% else %}
    store_y(top + ty + {{ r * TY }}u, column, low);
    if (column + 4u < {{ rows }}) { store_y(top + ty + {{ r * TY }}u, column + 4u, high); }
  {% endif %}
  }
{% endfor %}
}
