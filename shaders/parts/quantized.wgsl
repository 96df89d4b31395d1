{# What the templates for quantized weights share. A block is 32 weights of a row: `bits` words. #}

{# Four weights of a word, before their scale. A word of nibbles has two such halves. #}
{% macro levels(word, half) -%}
  {{ "byte" if bits == 8 else "nibble" }}_levels({{ word }}{{ " >> 16u" if half }}, {{ zero }}){{ ".yxwz" if high_first }}
{%- endmacro %}

{# Eight weights of a word of nibbles, times an f16 `scale`, as packed f16. The levels come two at
   a time, by the method of `library/levels.wgsl`. #}
{% macro scaled_halves(word, scale) -%}
  vec4u({% for pair in range(4) %}bitcast<u32>((bitcast<vec2h>((((({{ word }} >> {{ 8 * pair }}u) & 0xffu) * 0x1001u) & 0x000f000fu) | ({{ zero }} + 0x64006400u)) - 1032h){{ ".yx" if high_first }} * {{ scale }}), {% endfor %})
{%- endmacro %}
