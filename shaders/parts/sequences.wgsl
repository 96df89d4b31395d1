{# For recurrent kernels, whose calls hold S tokens of each of one or more sequences. Declares that
   sequence's first row `base`, the `slot` of its state, and whether it `continues` from that. #}
{% macro locate(sequence) %}
  {% if is_batched %}
  let base = {{ sequence }} * {{ S }};
  let slot = u32(load_places({{ sequence }}, 0u));
  let continues = load_places({{ sequence }}, 1u) > 0;
  {% else %}
  let base = 0u;
  let slot = 0u;
  let continues = {{ continues }} > 0u;
  {% endif %}
{% endmacro %}
