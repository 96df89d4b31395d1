{# The matmul for a few rows, bound by reading b: each element of it goes straight to registers.
   A workgroup takes BM rows and BN columns, and its `slices` of threads share K. #}
{% set TX = BN // 4 %}
var<workgroup> shares: array<vec4f, {{ BM * TX * slices }}>;

fn body(group: u32, thread: u32) {
  let column = (group % {{ tiles_n }} * {{ TX }}u + thread % {{ TX }}u) * 4u;
  let top = group / {{ tiles_n }} % {{ tiles_m }} * {{ BM }}u;
  let layer = group / {{ tiles_n }} / {{ tiles_m }};
  let batch = layer % {{ batches }};
  let start = layer / {{ batches }} * {{ chunk }};
  let end = min(start + {{ chunk }}, {{ K }});
  let slice = thread / {{ TX }}u;
{% for r in range(BM) %}
  var sum{{ r }} = vec4f();
{% endfor %}
  for (var k = start + slice * 4u; k < end && column < {{ N }}; k += {{ 4 * slices }}u) {
{% for e in range(4) %}
    var b{{ e }} = vec4f();
    {{ "if (k + %du < end)" % e if ragged and e }} { b{{ e }} = load_b(batch, k + {{ e }}u, column); }
{% endfor %}
{% for r in range(BM) %}
    sum{{ r }} += mat4x4f(b0, b1, b2, b3) * load_a(batch, min(top + {{ r }}u, {{ M }} - 1u), k);
{% endfor %}
  }
{% for r in range(BM) %}
  shares[{{ r * TX * slices }}u + thread] = sum{{ r }};
{% endfor %}
  workgroupBarrier();
  if (slice < {{ BM }}u && top + slice < {{ M }} && column < {{ N }}) {
    let at = slice * {{ TX * slices }}u + thread % {{ TX }}u;
    store_y(layer, top + slice, column, {% for z in range(slices) %}{{ " + " if z }}shares[at + {{ z * TX }}u]{% endfor %});
  }
}
