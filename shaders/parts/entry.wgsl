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
{% if by_subgroups %}
var<private> subgroup: u32;
{% endif %}
{% if overflow %}
// The largest finite magnitude that this thread rounds to float16. Its bits are doubled, which
// drops the sign, and raised by one exponent, which wraps infinities and NaN round to zero.
var<private> range_peak: u32;
fn watch_range(x: f32) { range_peak = max(range_peak, bitcast<u32>(x) * 2u + 0x01000000u); }
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(num_workgroups) grid: vec3u,
{% if by_subgroups %}
  @builtin(subgroup_id) subgroup_id: u32,
  @builtin(subgroup_size) subgroup_size: u32,
  @builtin(subgroup_invocation_id) lane: u32,
) {
  // WGSL promises no relation between subgroups and the local index.
  let index = subgroup_id * subgroup_size + lane;
  subgroup = subgroup_id;
{% else %}
  @builtin(local_invocation_index) index: u32,
) {
{% endif %}
{% if hides %}
  hidden_zero = id.z;
{% endif %}
{% if groups %}
  let group = {{ first_group + " + " if first_group }}id.y * grid.x + id.x;
  if (group < {{ groups }}) { body(group, index); }
{% else %}
  body({{ first_group + " + " if first_group }}id.x, index);
{% endif %}
{% if overflow %}
  if (range_peak >= 0x8fffe000u) { failure = vec4u(0u, 0u, {{ overflow }}, 0u); }  // 65520
{% endif %}
}
