{# What makes a quantized matmul one of a mixture's: each pair of a token and one of its experts is
   a row of x, with that expert's weights. `experts` is an `Experts`, or none for a plain layer.

   Tiles work on slots. A row of `slots` holds pairs that have one expert, and then that expert. #}
{% from "parts/blocks.wgsl" import declare_decoder with context %}

{% macro declare_vector_decoder(d, n) %}
  {% if experts %}
var<private> own_row: u32;
fn first_quad(pair: u32) -> u32 { return min(u32(load_ids(pair)), {{ experts.count - 1 }}u) * {{ d.quads }}u; }
  {% endif %}
  {% if not experts %}
{{ declare_decoder(d, n) }}
  {% elif experts.summed %}
{# A token's experts lie end to end along K, so that one sum covers them all. #}
{{ declare_decoder(d, n, locate="vec2u(first_quad(own_row * %du + block / %du) + quad, block %% %du)" % (experts.chosen, d.blocks, d.blocks)) }}
  {% else %}
{{ declare_decoder(d, n, locate="vec2u(first_quad(own_row) + quad, block)") }}
  {% endif %}
{% endmacro %}

{% macro declare_tile_decoder(d, by_words) %}
{{ "var<private> first_quad: u32;" if experts }}
{{ declare_decoder(d, by_words=by_words, locate="vec2u(%squad, block)" % ("first_quad + " if experts else "")) }}
{% endmacro %}

{# Takes the expert of the tile from row `top` on, or leaves if no pairs are left for it. #}
{% macro enter_tile(d) %}
  {% if experts %}
  let expert = load_slots(top / {{ height }}u, {{ height }}u);
  if (expert < 0) { return; }
  first_quad = u32(expert) * {{ d.quads }}u;
  {% endif %}
{% endmacro %}

{# The row of x in a slot. #}
{% macro source_row(slot) -%}
  {{ "u32(load_slots((%s) / %du, (%s) %% %du))" % (slot, height, slot, height) if experts else slot }}
{%- endmacro %}

{# The layer and the row that a slot's results go to. Layers are summed later, as in split-K. #}
{% macro target(layer, slot) -%}
  {% if experts and experts.summed -%}
  {{ source_row(slot) }} % {{ experts.chosen }}u, {{ source_row(slot) }} / {{ experts.chosen }}u
  {%- else -%}
  {{ layer }}, {{ source_row(slot) }}
  {%- endif %}
{%- endmacro %}
