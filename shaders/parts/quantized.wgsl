{# How the templates for quantized weights decode them. A block is 32 weights of a row: `d.bits`
   words of codes. `d` is a `Decoder` (ops/kernels/matmul/decoders.py). #}

{# Four weights of a word, before their scale. A word of nibbles has two such halves. `high` has
   the word's high bits, if the type has any. #}
{% macro levels(d, word, half, high="") -%}
  {% if d.high_bits -%}
  wide_levels(wide_codes({{ word }}, {{ high }}, {{ d.high_bits }}u){{ " >> vec2u(16u)" if half }}, {{ 8 * 2 ** d.high_bits }}.0, {{ zero }})
  {%- else -%}
  {{ "byte" if d.bits == 8 else "nibble" }}_levels({{ word }}{{ " >> 16u" if half }}, {{ zero }}){{ ".yxwz" if d.high_first }}
  {%- endif %}
{%- endmacro %}

{# Eight weights of a word of nibbles, times an f16 `scale`, as packed f16. The levels come two at
   a time, by the method of `library/levels.wgsl`. #}
{% macro scaled_halves(d, word, scale) -%}
  vec4u({% for pair in range(4) %}bitcast<u32>((bitcast<vec2h>((((({{ word }} >> {{ 8 * pair }}u) & 0xffu) * 0x1001u) & 0x000f000fu) | ({{ zero }} + 0x64006400u)) - 1032h){{ ".yx" if d.high_first }} * {{ scale }}), {% endfor %})
{%- endmacro %}
