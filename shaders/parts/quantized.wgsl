{# What the templates for quantized weights share. A block is 32 weights of a row: `bits` words. #}

{# Four weights of a word, before their scale. A word of nibbles has two such halves. #}
{% macro levels(word, half) -%}
  {{ "byte" if bits == 8 else "nibble" }}_levels({{ word }}{{ " >> 16u" if half }}, {{ zero }}){{ ".yxwz" if high_first }}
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
