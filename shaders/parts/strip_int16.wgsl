{# The arithmetic of `matmul/quantized_matvec.wgsl` on packed dot products, which take the codes as
   they are. Each 16 values of x share a unit, and each is a multiple of it with two int8 digits. #}

{% macro declare() %}
var<workgroup> staged: array<array<vec4u, {{ chunk + 2 }}>, 4>;
// For each half of a block: its unit, and the sum of its values.
var<workgroup> halves: array<array<vec2f, 2>, {{ chunk }}>;
{% endmacro %}

{# Stages `x0` and `x1` as that `piece` of the chunk, in the order of a word's unpacked codes.
   The neighbouring thread has the other piece of that half. #}
{% macro stage(d) %}
  {% set nibbles = ["vec4f(x0.xz, x1.xz)", "vec4f(x0.yw, x1.yw)"] %}
  {% set first, second = ["x0", "x1"] if d.bits == 8 else nibbles[::-1] if d.high_first else nibbles %}
      let peak = max(peak_bits(x0), peak_bits(x1));
      let unit = digit_unit(max(peak, subgroupShuffleXor(peak, 1u)));
      let line = vec4u(two_digits({{ first }}, 1.0 / unit), two_digits({{ second }}, 1.0 / unit));
      let total = digit_sum(line.xy) + digit_sum(line.zw);
      let both = total + subgroupShuffleXor(total, 1u);
      staged[piece % 4u][piece / 4u] = line;
      if (piece % 2u == 0u) { halves[piece / 4u][piece / 2u % 2u] = unit * vec2f(1.0, f32(both)); }
{% endmacro %}

{# Adds to `sum` the products of the chunk's block `own` with each row's `words`. #}
{% macro accumulate(d, n) %}
  {% for j in range(4) %}
    let line{{ j }} = staged[{{ j }}][own];
    {{ "let high%d = high_bits%s(scales, %du);" % (j, n, j) if d.high_bits }}
    {% for r in range(4) %}
      {% if d.bits == 8 %}
    let dots{{ j }}_{{ r }} = digit_dots(words{{ r }}_{{ j // 2 }}.{{ "zw" if j % 2 else "xy" }}, line{{ j }});
      {% else %}
    let dots{{ j }}_{{ r }} = digit_dots(wide_codes(words{{ r }}_0[{{ j }}], {{ "high%d[%d]" % (j, r) if d.high_bits else "0u" }}, {{ d.high_bits }}u), line{{ j }});
      {% endif %}
    {% endfor %}
  {% endfor %}
  {% for h in range(2) %}
    let half{{ h }} = halves[own][{{ h }}];
    let part{{ h }} = vec4f({% for r in range(4) %}digit_value(dots{{ 2 * h }}_{{ r }} + dots{{ 2 * h + 1 }}_{{ r }}), {% endfor %}) * half{{ h }}.x{{ " - %d.0 * half%d.y" % (8 * 2 ** d.high_bits, h) if d.bits != 8 }};
  {% endfor %}
  {% if d.has_halves %}
    sum = fma(part0, finish_scales{{ n }}(scales), fma(part1, finish_second{{ n }}(scales), sum));
  {% else %}
    sum = fma(part0 + part1, finish_scales{{ n }}(scales), sum);
  {% endif %}
  {% if d.has_offsets %}
    sum = fma(vec4f(half0.y + half1.y), finish_second{{ n }}(scales), sum);
  {% endif %}
{% endmacro %}
