{# Merges what a few workgroups left for their chunks of the keys. A thread takes one vector. #}
fn body(group: u32, thread: u32) {
  let row = (group * 128u + thread) / {{ DV }}u;
  let column = (group * 128u + thread) % {{ DV }}u * 4u;
  if (row >= {{ layers }} * {{ S }}) { return; }
  var peak = {{ lowest }};
  var total = 0.0;
  var sum = vec4f();
  for (var first = 0u; first < {{ splits }}; first += 4u) {
{% for i in range(4) %}
    {
      let split = min(first + {{ i }}u, {{ splits }} - 1u);
      let weight = load_chunk_weights(split, row, 0u);
      let higher = max(peak, weight.x);
      let factors = exp(vec2f(peak, weight.x) - softmax_shift(higher));
      let counts = first + {{ i }}u < {{ splits }};
      peak = higher;
      total = dot(factors, vec2f(total, select(0.0, weight.y, counts)));
      sum = mat2x4f(sum, select(vec4f(), load_chunk_sums(split, row, column), counts)) * factors;
    }
{% endfor %}
  }
  let query = row / {{ heads }};
  sum *= select(1.0 / total, {{ empty }}, bitcast<u32>(total) == 0u);
  store_y(query / {{ S }}, row % {{ heads }}, query % {{ S }}, column, sum);
}
