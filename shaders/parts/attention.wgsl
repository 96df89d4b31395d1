{# What the attention kernels share: which queries and keys a workgroup has, and the merging of
   partial results. A partial result is sums of values, with their weights' maximum and total. #}

{# The first key in the `window` of the query at a position. #}
{% macro first_key(position) %}
  {%- if window.chunked %}({{ position }}) / {{ window.size }}u * {{ window.size }}u
  {%- else %}(max({{ position }} + 1u, {{ window.size }}u) - {{ window.size }}u){% endif %}
{% endmacro %}

{# Soft-caps a variable that holds one score, or a vector of them. #}
{% macro cap(score, is_vector=true) %}
  {% if is_vector %}
    {{ score }} = {{ softcap }} * vec4f({% for i in range(4) %}safe_tanh({{ score }}[{{ i }}] / {{ softcap }}), {% endfor %});
  {% else %}
    {{ score }} = {{ softcap }} * safe_tanh({{ score }} / {{ softcap }});
  {% endif %}
{% endmacro %}

{# Sets the first query `top`, the `batch` and `head`, and the keys from `start` to `end`. With
   `partial` those lie in the `split`-th chunk. `start` is a multiple of `keys`. #}
{% macro block_position(queries, keys) %}
  {% if causal %}
  // The last queries see the most keys, so they start first.
  let top = ({{ blocks }} - 1u - group / {{ layers }} % {{ blocks }}) * {{ queries }}u;
  let layer = group % {{ layers }};
  {% else %}
  let top = group % {{ blocks }} * {{ queries }}u;
  let layer = group / {{ blocks }} % {{ layers }};
  {% endif %}
  let head = layer % {{ heads }};
  let batch = layer / {{ heads }};
  var start = {{ "%s / %du * %du" % (first_key("top + %s" % offset), keys, keys) if window else "0u" }};
  var end = {{ "min(%s, top + %du + %s)" % (L, queries, offset) if causal else L }};
  {% if span_queries %}
  if ({{ spans }} > 0u) {
    var hidden = vec2u(end);
    {% for first in range(0, queries, span_queries) %}
    let span{{ first }} = min((top + {{ first }}u) / {{ span_queries }}u, max({{ spans }}, 1u) - 1u);
    hidden = min(hidden, vec2u(vec2i(load_spans(batch, head, span{{ first }}, 0u), load_spans(batch, head, span{{ first }}, 1u))));
    {% endfor %}
    start = hidden.x / {{ keys }}u * {{ keys }}u;
    end -= hidden.y;
  }
  {% endif %}
  {% if partial %}
  let split = group / {{ blocks }} / {{ layers }};
  start = max(start, split * {{ chunk }});
  end = min(end, (split + 1u) * {{ chunk }});
  {% endif %}
{% endmacro %}

{# Merges partial results into the variables `peak`, `total` and `sum`. Each of `weights` is the
   code of a vector of the maximum and the total, and may name those variables, as `sums` may. #}
{% macro merge_partials(weights, sums) %}
  {
  {% for weight in weights %}
    let weight{{ loop.index0 }} = {{ weight }};
  {% endfor %}
    peak = weight0.x;
  {% for i in range(1, weights | length) %}
    peak = max(peak, weight{{ i }}.x);
  {% endfor %}
  {% for part in sums %}
    {% set i = loop.index0 %}
    let factor{{ i }} = exp(weight{{ i }}.x - softmax_shift(peak));
    total = {{ "fma(factor%d, weight%d.y, total)" % (i, i) if i else "factor0 * weight0.y" }};
    sum = {{ "fma(vec4f(factor%d), %s, sum)" % (i, part) if i else "factor0 * %s" % part }};
  {% endfor %}
  }
{% endmacro %}

{# Stores four sums of a query from `column` on: as a partial result, or divided by their total. #}
{% macro store_result(head, query, column, sum, peak, total, partial) %}
  {% if partial %}
    let row = (batch * {{ S }} + {{ query }}) * {{ heads }} + {{ head }};
    store_chunk_sums(split, row, {{ column }}, {{ sum }});
    if ({{ column }} == 0u) { store_chunk_weights(split, row, 0u, vec4f({{ peak }}, {{ total }}, 0.0, 0.0)); }
  {% elif has_sinks %}
    let sink = exp(min(load_sinks({{ head }}) - {{ peak }}, 80.0));
    store_y(batch, {{ head }}, {{ query }}, {{ column }}, {{ sum }} / ({{ total }} + sink));
  {% else %}
    store_y(batch, {{ head }}, {{ query }}, {{ column }}, {{ sum }} * select(1.0 / {{ total }}, {{ empty }}, bitcast<u32>({{ total }}) == 0u));
  {% endif %}
{% endmacro %}
