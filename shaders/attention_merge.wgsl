{# Merges what a few workgroups left for their chunks of the keys. A thread takes one vector. #}
fn body(group: u32, thread: u32) {
  let row = (group * 128u + thread) / {{ DV }}u;
  let column = (group * 128u + thread) % {{ DV }}u * 4u;
  if (row >= {{ layers }} * {{ S }}) { return; }
  var peak = {{ lowest }};
  var total = 0.0;
  var sum = vec4f();
  for (var split = 0u; split < {{ splits }}; split++) {
    let weight = load_chunk_weights(split, row, 0u);
    let higher = max(peak, weight.x);
    let factors = exp(vec2f(peak, weight.x) - softmax_shift(higher));
    peak = higher;
    total = dot(factors, vec2f(total, weight.y));
    sum = mat2x4f(sum, load_chunk_sums(split, row, column)) * factors;
  }
  let query = row / {{ heads }};
  sum *= select(1.0 / total, {{ empty }}, bitcast<u32>(total) == 0u);
  store_y(query / {{ S }}, row % {{ heads }}, query % {{ S }}, column, sum);
}
