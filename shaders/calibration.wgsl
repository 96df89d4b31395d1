{# Multiply-adds and nothing else, in enough independent chains for one workgroup to fill a core.
   Each step squares, so that no compiler can fold several into one. #}
struct Probe { iterations: u32, factor: f32, term: f32 }
@group(0) @binding(0) var<storage, read_write> result: f32;
@group(0) @binding(1) var<uniform> probe: Probe;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
  let term = probe.term;
{% for c in range(chains) %}
  var x{{ c }} = f32(id.x + {{ c }}u) * probe.factor;
{% endfor %}
  for (var i = 0u; i < probe.iterations; i++) {
{% for _ in range(unrolled) %}
    {% for c in range(chains) %}x{{ c }} = fma(x{{ c }}, x{{ c }}, term); {% endfor +%}
{% endfor %}
  }
  // The sum is never negative, which the compiler cannot know.
  let sum = {% for c in range(chains) %}{{ " + " if c }}x{{ c }}{% endfor %};
  if (sum < 0.0) { result = sum; }
}
