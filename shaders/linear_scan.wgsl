{# A workgroup keeps `block` rows of one head's state in registers, with `lanes` threads on each
   row. For each `tile` of tokens it loads their operands together, steps through them, and stores
   their results together, so that the serial part does not wait for memory. #}
{% from "parts/fold.wgsl" import declare_fold %}
{% from "parts/sequences.wgsl" import locate with context %}
{% set sums = "vec2f" if normalizes else "f32" %}
fn add_sums(a: {{ sums }}, b: {{ sums }}) -> {{ sums }} { return a + b; }
{{ declare_fold("row", along_row, sums, "add_sums") }}

var<workgroup> queries: array<array<array<vec4f, {{ lanes }}>, {{ vectors }}>, {{ tile }}>;
var<workgroup> keys: array<array<array<vec4f, {{ lanes }}>, {{ vectors }}>, {{ tile }}>;
var<workgroup> scalars: array<array<vec3f, {{ block }}>, {{ tile }}>;  // v, beta and the decay
var<workgroup> results: array<array<f32, {{ block }}>, {{ tile }}>;

{# Declares NAME_dot, the row's product with a query or key, and NAME_scale, which normalizes it. #}
{% macro project(name) %}
    {% set along %}{% for i in range(vectors) %}{{ " + " if i }}dot(h{{ i }}, {{ name }}{{ i }}){% endfor %}{% endset %}
    {% if normalizes %}
      let {{ name }}_sums = row_shuffled(vec2f({{ along }}, {% for i in range(vectors) %}{{ " + " if i }}dot({{ name }}{{ i }}, {{ name }}{{ i }}){% endfor %}));
      let {{ name }}_scale = inverseSqrt({{ name }}_sums.y + {{ epsilon }});
      let {{ name }}_dot = {{ name }}_sums.x * {{ name }}_scale;
    {% else %}
      let {{ name }}_dot = row_shuffled({{ along }});
    {% endif %}
{% endmacro %}
{# Runs the caller for each of the thread's vectors that lies within the row. #}
{% macro each_vector() %}
  {% for i in range(vectors) %}
    {{ "if (lane < %du)" % (quads - i * lanes) if (i + 1) * lanes > quads }} { {{ caller("h%d" % i, "4u * lane + %du" % (4 * i * lanes)) }} }
  {% endfor %}
{% endmacro %}

fn body(group: u32, thread: u32) {
  let head = group / {{ blocks }} % {{ heads }};
  let sequence = group / {{ blocks }} / {{ heads }};
{{ locate("sequence") }}
  let top = group % {{ blocks }} * {{ block }}u;
  let own = thread / {{ lanes }}u;
  let lane = thread % {{ lanes }}u;
  let row = min(top + own, {{ V }} - 1u);
  let is_inside = top + own < {{ V }};
  {% for i in range(vectors) %}var h{{ i }} = vec4f(); {% endfor +%}
  if (continues && is_inside) {
  {% call(h, column) each_vector() %}{{ h }} = load_state(slot * {{ heads }} + head, row, {{ column }});{% endcall %}
  }

  for (var done = 0u; done < {{ S }}; done += {{ tile }}u) {
    let first = base + done;
    let count = min({{ tile }}u, {{ S }} - done);
    for (var i = thread; i < count * {{ vectors * lanes }}u; i += {{ threads }}u) {
      let t = i / {{ vectors * lanes }}u;
      let quad = i % {{ vectors * lanes }}u;
      let column = 4u * min(quad, {{ quads - 1 }}u);
      queries[t][quad / {{ lanes }}u][lane] = select(vec4f(), load_q(first + t, head / {{ sharing }}, column), quad < {{ quads }}u);
      keys[t][quad / {{ lanes }}u][lane] = select(vec4f(), load_k(first + t, head / {{ sharing }}, column), quad < {{ quads }}u);
    }
    for (var t = thread / {{ block }}u; t < count; t += {{ lanes }}u) {
      let r = min(top + thread % {{ block }}u, {{ V }} - 1u);
      let decay = {{ "1.0" if by_key else "load_decay(first + t, head, %s, 0u)" % ("r" if decay_by_row else "0u") }};
      scalars[t][thread % {{ block }}u] = vec3f(load_v(first + t, head, r), load_beta(first + t, head, {{ "r" if beta_by_row else "0u" }}), decay);
    }
    workgroupBarrier();

    for (var t = 0u; t < count; t++) {
      let given = scalars[t][own];
      {% for i in range(vectors) %}let k{{ i }} = keys[t][{{ i }}][lane]; {% endfor +%}
  {% if by_key %}
    {% call(h, column) each_vector() %}{{ h }} *= load_decay(first + t, head, {{ "row" if decay_by_row else "0u" }}, {{ column }});{% endcall %}
  {% else %}
      {% for i in range(vectors) %}h{{ i }} *= given.z; {% endfor +%}
  {% endif %}
  {% if corrects %}
{{ project("k") }}
  {% endif %}
      let written = given.y * (given.x{{ " - k_dot" if corrects }}){{ " * k_scale" if normalizes }};
      {% for i in range(vectors) %}h{{ i }} += written * k{{ i }}; let q{{ i }} = queries[t][{{ i }}][lane]; {% endfor +%}
{{ project("q") }}
      if (lane == 0u) { results[t][own] = q_dot; }
    }
    workgroupBarrier();

    for (var t = thread / {{ block }}u; t < count; t += {{ lanes }}u) {
      let r = top + thread % {{ block }}u;
      if (r < {{ V }}) { store_y(first + t, head, r, results[t][thread % {{ block }}u]); }
    }
  }

  if (is_inside) {
  {% call(h, column) each_vector() %}store_next(slot * {{ heads }} + head, row, {{ column }}, {{ h }});{% endcall %}
  }
}
