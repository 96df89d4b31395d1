{# The k largest of a short row, as a router picks experts: their values' bits, then their places.
   A workgroup takes a row, and each value is ranked by counting those that come before it.
   With `softmax`, the values become shares of "all" of the row, or of the "chosen". #}
{% set run = 16 %}{# comparisons in a step of the loop, whose reads then overlap #}
var<workgroup> scores: array<f32, {{ length }}>;
var<workgroup> keys: array<i32, {{ length }}>;
var<workgroup> chosen: array<u32, {{ k }}>;

fn precedes(j: u32, i: u32, own: i32) -> u32 { return u32((keys[j] > own) | ((keys[j] == own) & (j < i))); }

fn body(group: u32, thread: u32) {
  for (var i = thread; i < {{ length }}u; i += {{ threads }}u) {
    let score = load_x(group, i);
    scores[i] = score;
    keys[i] = select(f32_rank(score), 0x7fffffff, either_nan(score, score));
  }
  workgroupBarrier();
  for (var i = thread; i < {{ length }}u; i += {{ threads }}u) {
    let own = keys[i];
    var rank = 0u{% for j in range(length - length % run, length) %} + precedes({{ j }}u, i, own){% endfor %};
{% if length >= run %}
    for (var j = 0u; j < {{ length - length % run }}u; j += {{ run }}u) {
  {% for step in range(run) %}
      rank += precedes(j + {{ step }}u, i, own);
  {% endfor %}
    }
{% endif %}
    if (rank < {{ k }}u) { chosen[rank] = i; }
  }
  workgroupBarrier();
  if (thread < {{ k }}u) {
    var value = scores[chosen[thread]];
{% if softmax %}
    let peak = scores[chosen[0]];
    var total = 0.0;
    for (var j = 0u; j < {{ length if softmax == "all" else k }}u; j++) {
      total += exp(scores[{{ "j" if softmax == "all" else "chosen[j]" }}] - peak);
    }
    value = exp(value - peak) / total;
{% endif %}
    store_y(group, thread, bitcast<i32>(value));
    store_y(group, {{ k }}u + thread, i32(chosen[thread]));
  }
}
