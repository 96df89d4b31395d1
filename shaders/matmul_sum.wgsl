{# Adds up the partial results of a matmul whose K was split over workgroups. #}
fn body(group: u32, thread: u32) {
  let i = group * 128u + thread;
  let column = i % {{ width }} * 4u;
  let row = i / {{ width }} % {{ M }};
  let batch = i / {{ width }} / {{ M }};
  if (batch < {{ batches }}) {
    var sum = vec4f();
    for (var split = 0u; split < {{ splits }}; split++) {
      sum += load_x(split * {{ batches }} + batch, row, column);
    }
    store_y(batch, row, column, sum);
  }
}
