{# One thread solves for one right-hand side, by substituting forward and then back. The rows are
   swapped before that, or for the transposed system after it. #}
fn factor(item: u32, i: u32, j: u32) -> f32 { return load_factors(item, {{ "j, i" if transposed else "i, j" }}); }

{% macro swap_rows(i) %}
  for (var step = 0u; step < {{ n }}; step++) {
    let other = u32(load_pivots(item, {{ i }}));
    let held = x[other];
    x[other] = x[{{ i }}];
    x[{{ i }}] = held;
  }
{% endmacro %}
fn body(group: u32, thread: u32) {
  let index = group * {{ threads }}u + thread;
  if (index >= {{ total }}) { return; }
  let item = index / {{ columns }};
  let column = index % {{ columns }};
  var x: array<f32, {{ largest }}>;
  for (var i = 0u; i < {{ n }}; i++) { x[i] = load_b(item, i, column); }
{{ swap_rows("step") if not transposed }}
  for (var i = 0u; i < {{ n }}; i++) {
    var rest = x[i];
    for (var j = 0u; j < i; j++) { rest -= factor(item, i, j) * x[j]; }
    x[i] = {{ "divide(rest, factor(item, i, i))" if transposed else "rest" }};
  }
  for (var step = 0u; step < {{ n }}; step++) {
    let i = {{ n }} - 1u - step;
    var rest = x[i];
    for (var j = i + 1u; j < {{ n }}; j++) { rest -= factor(item, i, j) * x[j]; }
    x[i] = {{ "rest" if transposed else "divide(rest, factor(item, i, i))" }};
  }
{{ swap_rows(n ~ " - 1u - step") if transposed }}
  for (var i = 0u; i < {{ n }}; i++) { store_x(item, i, column, x[i]); }
}
