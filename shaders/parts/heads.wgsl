{# For `attention/decode.wgsl`: makes one token's rows of the operands in `made`, which tells
   whether each has a norm (ops/kernels/attention/with_heads.py). A slot's threads make a row.
   The new key and value wait in `sums`, which is unused until the end. #}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place %}
{% set slots = 256 // lanes %}
{% set squares = [] %}
{% for name in made if made[name] %}{% set _ = squares.append("squares_" ~ name) %}{% endfor %}
{% set vectors = {"q": D, "k": D, "v": DV} %}
{% set waiting = {"k": "sums[0][0]", "v": "sums[0][1]"} %}

{% macro declare_heads() %}
  {% if squares %}
{{ declare_fold("squares", along_head, "f32", "plus", squares | length) }}
  {% endif %}
{% endmacro %}

{% macro place(name) %}
  {%- set row = "first_head + slot" if name == "q" else "first_head / %du" % shared_heads %}
  {%- if made[name] %}{{ row }}, 4u * lane{% else %}4u * (({{ row }}) * {{ vectors[name] }}u + lane){% endif %}
{% endmacro %}

{% macro make_heads() %}
  let lane = thread % {{ lanes }}u;
  {% for name in made %}
    {# The key and the value go to subgroups of their own, where they wait for no query. #}
    {% set is_mine = "slot < %du" % G if name == "q" else "has_token && slot == %du" % (slots // 2 if name == "k" else slots - 1) %}
  let makes_{{ name }} = {{ is_mine }} && lane < {{ vectors[name] }}u;
  var new_{{ name }} = vec4f();
    {% if made[name] %}
  var squares_{{ name }} = 0.0;
  if (makes_{{ name }}) {
    let raw = load_raw_{{ name }}({{ place(name) }});
    new_{{ name }} = load_values_{{ name }}({{ place(name) }});
    squares_{{ name }} = dot(raw, raw);
  }
    {% else %}
  if (makes_{{ name }}) { new_{{ name }} = load_new_{{ name }}({{ place(name) }}); }
    {% endif %}
  {% endfor %}
  {% if squares %}
{{ fold_in_place("squares", along_head, squares) }}
  {% endif %}
  {% for name in made %}
  if (makes_{{ name }}) {
    {% if made[name] %}
    let factor = inverseSqrt(squares_{{ name }} / {{ 4 * vectors[name] }}.0 + {{ floats["epsilon_" ~ name] }});
    new_{{ name }} = load_new_{{ name }}({{ place(name) }}, new_{{ name }} * factor);
    {% endif %}
    {% if name == "q" %}
    new_q *= {{ scale }};
    {% else %}
    {{ waiting[name] }}[lane] = new_{{ name }};
    if (first_head % {{ shared_heads }}u == 0u) { store_kept_{{ name }}({{ place(name) }}, new_{{ name }}); }
    {% endif %}
  }
  {% endfor %}
  {% if "q" in made %}
  if (slot < {{ G }}u && lane < {{ -(-D // 4) * 4 }}u) { queries[slot][lane / 4u][lane % 4u] = new_q; }
  {% endif %}
{% endmacro %}
