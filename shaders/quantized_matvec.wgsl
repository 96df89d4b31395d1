{# One row of x times quantized weights [rows, K], bound by reading those. A thread takes four rows
   of weights, and TX threads share K. They ask for `steps` blocks of each row at once, and stage
   that much of x while they wait. #}
{% from "quantized_parts.wgsl" import levels, gate_function %}
{% set TY, span, W = threads // TX, TX * steps, bits // 4 %}
{% set firsts = [TX, 8] | min %}
var<workgroup> staged: array<vec4f, {{ 8 * (span + 1) }}>;
var<workgroup> shares: array<vec4f, {{ threads }}>;
{% if norm %}
var<workgroup> squares: array<f32, {{ threads }}>;
{% endif %}
{{ gate_function(gate) if gate }}
fn total(slot: u32) -> vec4f {
  return {% for i in range(firsts) %}{{ " + " if i }}shares[slot * {{ TX }}u + {{ i }}u]{% endfor %};
}

fn body(group: u32, thread: u32) {
  let m = group % {{ M }};
  let top = group / {{ M }} * {{ 4 * TY }}u;
  let tx = thread % {{ TX }}u;
  let last = {{ rows }} - 1u;
  let row = min(top + thread / {{ TX }}u * 4u, last / 4u * 4u);
  var sum = vec4f();
  var square = 0.0;
  for (var first = 0u; first < {{ blocks }}; first += {{ span }}u) {
{% for u in range(steps) %}
    let block{{ u }} = min(first + {{ u * TX }}u + tx, {{ blocks }} - 1u);
  {% for r in range(4) %}
    {% for w in range(W) %}
    let words{{ u }}_{{ r }}_{{ w }} = bitcast<vec4u>(load_codes(min(row + {{ r }}u, last), block{{ u }} * {{ 4 * W }}u + {{ 4 * w }}u));
    {% endfor %}
  {% endfor %}
    let scale{{ u }} = load_scales(block{{ u }} / {{ group_blocks }}, row);
{% endfor %}
{% for i in range(0, 8 * span, threads) %}
    let k{{ i }} = 32u * first + 4u * (thread + {{ i }}u);
    let x{{ i }} = load_x(m, min(k{{ i }}, 32u * {{ blocks }} - 4u));
  {% if norm %}
    let gain{{ i }} = load_gain(min(k{{ i }}, 32u * {{ blocks }} - 4u));
  {% endif %}
{% endfor %}
{% for i in range(0, 8 * span, threads) %}
    {{ "if (thread < %du)" % (8 * span - i) if i + threads > 8 * span }} {
      let inside = k{{ i }} < 32u * {{ blocks }};
  {% if norm %}
      square += select(0.0, dot(x{{ i }}, x{{ i }}), inside);
  {% endif %}
      staged[thread % 8u * {{ span + 1 }}u + (thread + {{ i }}u) / 8u] = select(vec4f(), x{{ i }}{{ " * gain%d" % i if norm }}, inside);
    }
{% endfor %}
    workgroupBarrier();
{% for u in range(steps) %}
    {
      {% for r in range(4) %}var part{{ r }} = vec4f(); {% endfor +%}
  {% for j in range(8) %}
      let four{{ j }} = staged[{{ j * (span + 1) + u * TX }}u + tx];
    {% for r in range(4) %}
      part{{ r }} = fma({{ levels("words%d_%d_" % (u, r), j, bits, high_first) }}, four{{ j }}, part{{ r }});
    {% endfor %}
  {% endfor %}
      let parts = transpose(mat4x4f(part0, part1, part2, part3));
      sum = fma((parts[0] + parts[1]) + (parts[2] + parts[3]), scale{{ u }}, sum);
    }
{% endfor %}
    {{ "workgroupBarrier();" if repeats }}
  }

  shares[thread] = sum;
  {{ "squares[thread] = square;" if norm }}
  workgroupBarrier();
{% if TX > firsts %}
  if (tx < {{ firsts }}u) { shares[thread] = sum{% for i in range(firsts, TX, firsts) %} + shares[thread + {{ i }}u]{% endfor %}; }
{% endif %}
{% if norm %}
  if (thread < 16u) { squares[thread] = square{% for i in range(16, threads, 16) %} + squares[thread + {{ i }}u]{% endfor %}; }
{% endif %}
  {{ "workgroupBarrier();" if norm or TX > firsts }}
  let column = top{{ " / 2u" if gate }} + 4u * thread;
  if (thread < {{ TY // 2 if gate else TY }}u && column < {{ rows }}{{ " / 2u" if gate }}) {
{% if norm %}
    let factor = inverseSqrt(({% for i in range(16) %}{{ " + " if i }}squares[{{ i }}]{% endfor %}) / f32(32u * {{ blocks }}) + {{ epsilon }});
{% else %}
    let factor = 1.0;
{% endif %}
    store_y(m, column, {{ "through_gate(total(2u * thread) * factor, total(2u * thread + 1u) * factor)" if gate else "total(thread) * factor" }});
  }
}
