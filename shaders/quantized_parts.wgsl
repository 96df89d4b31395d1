{# What the templates for quantized weights share. A block is 32 weights of a row, held in
   `bits / 4` vectors of words, which are named `words` and a number. #}

{# Weights 4j to 4j + 3 of a block, before their scale. #}
{% macro levels(words, j) -%}
  {% if bits == 8 %}byte_levels({{ words }}{{ j // 4 }}[{{ j % 4 }}], {{ zero }}){% else %}nibble_levels({{ words }}0[{{ j // 2 }}]{{ " >> 16u" if j % 2 }}, {{ zero }}){{ ".yxwz" if high_first }}{% endif %}
{%- endmacro %}

{# `steps` are WGSL expressions, each with the positions of its arguments; 0 is the gate itself. #}
{% macro gate_function(steps) %}
  {% for code, arguments in steps %}
fn gate_step{{ loop.index }}({% for _ in arguments %}{{ "abcdefgh"[loop.index0] }}: f32, {% endfor %}) -> f32 { return {{ code }}; }
  {% endfor %}
fn activate(v0: f32) -> f32 {
  {% for _, arguments in steps %}
  let v{{ loop.index }} = gate_step{{ loop.index }}({% for argument in arguments %}v{{ argument }}, {% endfor %});
  {% endfor %}
  return v{{ steps | length }};
}
fn through_gate(gate: vec4f, up: vec4f) -> vec4f {
  return vec4f(activate(gate.x), activate(gate.y), activate(gate.z), activate(gate.w)) * up;
}
{% endmacro %}
