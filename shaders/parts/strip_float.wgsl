{# The arithmetic of `matmul/quantized_matvec.wgsl` in float32. #}
{% from "parts/quantized.wgsl" import levels with context %}

{% macro declare() %}
var<workgroup> staged: array<array<vec4f, {{ chunk + 1 }}>, 8>;
{% endmacro %}

{# Stages `x0` as that `piece` of the chunk. #}
{% macro stage(d) %}
      staged[piece % 8u][piece / 8u] = x0;
{% endmacro %}

{% macro scale_parts(finish) %}
    sum = fma(vec4f({% for r in range(4) %}part{{ r }}.x + part{{ r }}.y, {% endfor %}), {{ finish }}(scales), sum);
{% endmacro %}

{# Adds to `sum` the products of the chunk's block `own` with each row's `words`. #}
{% macro accumulate(d, n) %}
  {% set W = d.bits // 4 %}
    {% for r in range(4) %}var part{{ r }} = vec2f(); {% endfor +%}
  {% for j in range(8) %}
    {% if d.has_halves and j == 4 %}
{{ scale_parts("finish_scales" ~ n) }}
    {% for r in range(4) %}part{{ r }} = vec2f(); {% endfor +%}
    {% endif %}
    {{ "let high%d = high_bits%s(scales, %du);" % (j // 2, n, j // 2) if d.high_bits and j is even }}
    let four{{ j }} = staged[{{ j }}][own];
    {% for r in range(4) %}
    let levels{{ j }}_{{ r }} = {{ levels(d, "words%d_%d[%d]" % (r, j * W // 8, j * W // 2 % 4), j % (2 // W), "high%d[%d]" % (j // 2, r)) }};
    part{{ r }} = fma(levels{{ j }}_{{ r }}.zw, four{{ j }}.zw, fma(levels{{ j }}_{{ r }}.xy, four{{ j }}.xy, part{{ r }}));
    {% endfor %}
  {% endfor %}
{{ scale_parts(("finish_second" if d.has_halves else "finish_scales") ~ n) }}
  {% if d.has_offsets %}
    sum = fma(vec4f(dot({% for j in range(8) %}{{ " + " if j }}four{{ j }}{% endfor %}, vec4f(1.0))), finish_second{{ n }}(scales), sum);
  {% endif %}
{% endmacro %}
