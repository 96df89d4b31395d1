{# Adds up the partial results of a matmul whose K was split over workgroups. #}
fn body(group: u32, thread: u32) {
  let i = group * 128u + thread;
  let column = i % {{ width }} * 4u;
  let row = i / {{ width }} % {{ M }};
  let batch = i / {{ width }} / {{ M }};
  if (batch < {{ batches }}) {
    var sum = vec4f();
    {# The driver unrolls no loop, and loads overlap only within an iteration. #}
    for (var first = 0u; first < {{ splits }}; first += {{ unrolled }}u) {
{% for i in range(unrolled) %}
      let x{{ i }} = load_x(min(first + {{ i }}u, {{ splits }} - 1u) * {{ batches }} + batch, row, column);
      sum += select(vec4f(), x{{ i }}, first + {{ i }}u < {{ splits }});
{% endfor %}
    }
    store_y(batch, row, column, sum);
  }
}
