{# Merges what workgroups left for their chunks of the keys. `slots` threads share the chunks of
   one vector of the result: one where rows are many, and more where chunks are. #}
{% from "parts/attention.wgsl" import merge_partials, store_result with context %}
{% set items, together = threads // slots, 4 %}
{% if slots > 1 %}
var<workgroup> sums: array<array<vec4f, {{ items }}>, {{ slots }}>;
var<workgroup> weights: array<array<vec2f, {{ items }}>, {{ slots }}>;
{% endif %}

fn body(group: u32, thread: u32) {
  let slot = thread / {{ items }}u;
  let place = thread % {{ items }}u;
  let item = group * {{ items }}u + place;
  let row = min(item / {{ DV }}u, {{ rows }} - 1u);
  let column = item % {{ DV }}u * 4u;
  var peak = {{ lowest }};
  var total = 0.0;
  var sum = vec4f();
  for (var first = slot; first < {{ splits }}; first += {{ together * slots }}u) {
{% for i in range(together) %}
    let counts{{ i }} = first + {{ i * slots }}u < {{ splits }};
    let split{{ i }} = select(first, first + {{ i * slots }}u, counts{{ i }});
    let chunk_weight{{ i }} = load_chunk_weights(split{{ i }}, row, 0u).xy * vec2f(1.0, f32(counts{{ i }}));
    let chunk_sum{{ i }} = select(vec4f(), load_chunk_sums(split{{ i }}, row, column), counts{{ i }});
{% endfor %}
{{ merge_partials(["vec2f(peak, total)"] + numbered("chunk_weight%d", together), ["sum"] + numbered("chunk_sum%d", together)) }}
  }
{% if slots > 1 %}
  sums[slot][place] = sum;
  weights[slot][place] = vec2f(peak, total);
  workgroupBarrier();
{% endif %}
  if (slot == 0u && item < {{ rows }} * {{ DV }}u) {
{% if slots > 1 %}
{{ merge_partials(numbered("weights[%d][place]", slots), numbered("sums[%d][place]", slots)) }}
{% endif %}
    let batch = row / {{ heads }} / {{ S }};
{{ store_result("row %% %s" % heads, "row / %s %% %s" % (heads, S), "column", "sum", "peak", "total", false) }}
  }
}
