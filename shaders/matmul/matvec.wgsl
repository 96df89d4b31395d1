{# The matmul for a few rows, bound by reading b: each element of it goes straight to registers.
   A workgroup takes BM rows and BN columns, and its `slices` of threads split K. #}
{% from "parts/fold.wgsl" import declare_fold, run_folds %}
{% from "parts/matmul.wgsl" import tile_position with context %}
{% set TX = BN // 4 %}
{{ declare_fold("slices", across_slices, "vec4f", "plus4", BM) }}

fn body(group: u32, thread: u32) {
{{ tile_position(BM, BN) }}
  let column = left + thread % {{ TX }}u * 4u;
  let slice = thread / {{ TX }}u;
{% for r in range(BM) %}
  var sum{{ r }} = vec4f();
{% endfor %}
  for (var first = start + slice * 4u; first < end && column < {{ N }}; first += {{ 4 * slices * unrolled }}u) {
{% for step in range(0, 4 * slices * unrolled, 4 * slices) %}
    {
      // Steps past the end repeat the first, and count for nothing.
      let counts = first + {{ step }}u < end;
      let k = select(first, first + {{ step }}u, counts);
  {% for e in range(4) %}
      let b{{ e }} = {{ "select(vec4f(), load_b(batch, min(k + %du, end - 1u), column), k + %du < end)" % (e, e) if ragged and e else "load_b(batch, k + %du, column)" % e }};
  {% endfor %}
  {% for r in range(BM) %}
      sum{{ r }} += select(vec4f(), mat4x4f(b0, b1, b2, b3) * load_a(batch, min(top + {{ r }}u, {{ M }} - 1u), k), counts);
  {% endfor %}
    }
{% endfor %}
  }
{{ run_folds([("slices", across_slices, numbered("sum%d", BM))]) }}
  if (slice < {{ BM }}u && top + slice < {{ M }} && column < {{ N }}) {
    store_y(layer, top + slice, column, slices_total(slice, thread));
  }
}
