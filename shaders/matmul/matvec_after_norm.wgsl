{# `matvec.wgsl` for one short row x, which is computed from the RMS norm of `raw`. The first
   workgroup stores x. All the loads come first, so that their latencies overlap. #}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place, run_folds %}
{% set TX, steps = BN // 4, range(0, length, 4 * slices) %}
{{ declare_fold("slices", across_slices, "vec4f", "plus4") }}
{{ declare_fold("raw_squares", everyone, "f32", "plus") }}

fn body(group: u32, thread: u32) {
  let row = group / {{ tiles_n }};
  let column = group % {{ tiles_n }} * {{ BN }}u + thread % {{ TX }}u * 4u;
  let slice = thread / {{ TX }}u;
  var square = 0.0;
{% for step in steps %}
  // Steps past the end repeat the last, and count for nothing.
  let counts{{ step }} = 4u * slice + {{ step }}u < {{ length }}u;
  let k{{ step }} = min(4u * slice + {{ step }}u, {{ (length - 1) // 4 * 4 }}u);
  {% for e in range(4) %}
  let b{{ step }}_{{ e }} = fetch_b(0u, min(k{{ step }} + {{ e }}u, {{ length - 1 }}u), min(column, ({{ N }} - 1u) / 4u * 4u));
  {% endfor %}
  let fetched_raw{{ step }} = fetch_raw(row, k{{ step }});
  let fetched_x{{ step }} = fetch_x(row, k{{ step }});
{% endfor %}
{% for step in steps %}
  let raw{{ step }} = finish_raw(fetched_raw{{ step }});
  square += select(0.0, dot(raw{{ step }}, raw{{ step }}), counts{{ step }} && thread % {{ TX }}u == 0u);
{% endfor %}
{{ fold_in_place("raw_squares", everyone, ["square"]) }}
  let factor = inverseSqrt(square / {{ length }}.0 + {{ raw_epsilon }});
  var sum = vec4f();
{% for step in steps %}
  let x{{ step }} = finish_x(fetched_x{{ step }}, raw{{ step }} * factor);
  {% for e in range(4) %}
  sum += select(vec4f(), finish_b(b{{ step }}_{{ e }}) * x{{ step }}[{{ e }}], 4u * slice + {{ step + e }}u < {{ length }}u);
  {% endfor %}
{% endfor %}
  if (column == 0u) {
{% for step in steps %}
    if (counts{{ step }}) { store_kept(row, k{{ step }}, x{{ step }}); }
{% endfor %}
  }
{{ run_folds([("slices", across_slices, ["sum"])]) }}
  if (slice == 0u && column < {{ N }}) { store_y(0u, row, column, slices_total(0u, thread)); }
}
