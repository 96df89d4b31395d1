{# The matmul for a few rows, bound by reading b: each element of it goes straight to registers.
   A workgroup takes BM rows and BN columns, and its `slices` of threads share K. #}
{% set TX = BN // 4 %}
var<workgroup> shares: array<array<array<vec4f, {{ TX }}>, {{ slices }}>, {{ BM }}>;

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
{% for r in range(BM) %}
  shares[{{ r }}][slice][thread % {{ TX }}u] = sum{{ r }};
{% endfor %}
  workgroupBarrier();
  if (slice < {{ BM }}u && top + slice < {{ M }} && column < {{ N }}) {
    store_y(layer, top + slice, column, {% for z in range(slices) %}{{ " + " if z }}shares[slice][{{ z }}][thread % {{ TX }}u]{% endfor %});
  }
}
