{# The matmul for a few rows, bound by reading b: each element of it goes straight to registers.
   A workgroup takes BM rows and BN columns, and its `slices` of threads split K.
   With `raw_loads`, a is computed from the RMS norm of `raw`, and the first workgroup stores it. #}
{% from "parts/fold.wgsl" import declare_fold, run_folds %}
{% from "parts/matmul.wgsl" import raw_factor, tile_position with context %}
{% set TX = BN // 4 %}
{{ declare_fold("slices", across_slices, "vec4f", "plus4", BM) }}
{{ declare_fold("raw_squares", everyone, "f32", "plus") if raw_loads }}

fn body(group: u32, thread: u32) {
{{ tile_position(BM, BN) }}
  let column = left + thread % {{ TX }}u * 4u;
  let slice = thread / {{ TX }}u;
{% for r in range(BM) %}
  var sum{{ r }} = vec4f();
{% endfor %}
{% if raw_loads %}
{{ raw_factor("top", K) }}
{% endif %}
  for (var first = start + slice * 4u; first < end && column < {{ N }}; first += {{ 4 * slices * unrolled }}u) {
{% for step in range(0, 4 * slices * unrolled, 4 * slices) %}
    {
      // Steps past the end repeat the first, and count for nothing.
      let counts = first + {{ step }}u < end;
      let k = select(first, first + {{ step }}u, counts);
  {% for e in range(4) %}
      let b{{ e }} = {{ "select(vec4f(), load_b(batch, min(k + %du, end - 1u), column), k + %du < end)" % (e, e) if ragged and e else "load_b(batch, k + %du, column)" % e }};
  {% endfor %}
  {% if raw_loads %}
      let x = finish_x(fetch_x(top, k), finish_raw(fetch_raw(top, k)) * raw_factor);
      if (column == 0u && counts) { store_kept(top, k, x); }
  {% endif %}
  {% for r in range(BM) %}
      sum{{ r }} += select(vec4f(), mat4x4f(b0, b1, b2, b3) * {{ "x" if raw_loads else "load_a(batch, min(top + %du, %s - 1u), k)" % (r, M) }}, counts);
  {% endfor %}
    }
{% endfor %}
  }
{{ run_folds([("slices", across_slices, numbered("sum%d", BM))]) }}
  if (slice < {{ BM }}u && top + slice < {{ M }} && column < {{ N }}) {
    store_y(layer, top + slice, column, slices_total(slice, thread));
  }
}
