{# What surrounds a template's `body`: parameters, the failure flag and the folded grid. #}
{% if parameters %}
struct Parameters { {% for i in range(parameters) %}v{{ i }}: u32, {% endfor %}}
@group(0) @binding({{ first }}) var<uniform> parameters: Parameters;
{% endif %}
{% if can_fail %}
@group(0) @binding({{ first + (1 if parameters else 0) }}) var<storage, read_write> failure: vec4u;
{% endif %}
{% if hides %}
var<private> hidden_zero: u32;
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(num_workgroups) grid: vec3u,
  @builtin(local_invocation_index) index: u32,
) {
{% if hides %}
  hidden_zero = id.z;
{% endif %}
  // With a range to go by, the driver folds more of the indexing.
  let thread = index % {{ threads }}u;
{% if groups %}
  let group = id.y * grid.x + id.x;
  if (group < {{ groups }}) { body(group, thread); }
{% else %}
  body(id.x, thread);
{% endif %}
}
