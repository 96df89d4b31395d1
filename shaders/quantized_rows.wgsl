{# Lays out one row of x for `quantized_matmul.wgsl`, after its RMS norm if there is one.
   With `coarse`, each block of 32 is rounded to int8 with a scale of its own. #}
{% if norm %}
var<workgroup> squares: array<f32, {{ threads }}>;
{% endif %}

fn body(row: u32, thread: u32) {
{% if norm %}
  var square = 0.0;
  for (var block = thread; block < {{ blocks }}; block += {{ threads }}u) {
  {% for j in range(8) %}
    let x{{ j }} = load_x(row, 4u * (block + {{ j }}u * {{ blocks }}));
  {% endfor %}
    square += {% for j in range(8) %}{{ " + " if j }}dot(x{{ j }}, x{{ j }}){% endfor %};
  }
  squares[thread] = square;
  workgroupBarrier();
  if (thread < 16u) { squares[thread] = square{% for i in range(16, threads, 16) %} + squares[thread + {{ i }}u]{% endfor %}; }
  workgroupBarrier();
  let factor = inverseSqrt(({% for i in range(16) %}{{ " + " if i }}squares[{{ i }}]{% endfor %}) / f32(32u * {{ blocks }}) + {{ epsilon }});
{% endif %}
  for (var block = thread; block < {{ blocks }}; block += {{ threads }}u) {
{% for j in range(8) %}
    let x{{ j }} = load_x(row, 32u * block + {{ 4 * j }}u){{ " * factor * load_gain(32u * block + %du)" % (4 * j) if norm }};
{% endfor %}
{% if coarse %}
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    var bits = vec4u();
  {% for j in range(8) %}
    bits = max(bits, bitcast<vec4u>(x{{ j }}) & vec4u(0x7fffffffu));
  {% endfor %}
    let peak = bitcast<f32>(max(max(bits.x, bits.y), max(bits.z, bits.w)));
    let inverse = 1.0 / max(peak, 1e-37);
    // First the columns of the weights' low nibbles, then those of the high ones.
  {% for lanes in (["yw", "xz"] if high_first else ["xz", "yw"]) %}
    store_rows(2u * block + {{ loop.index0 }}u, row, 0u, bitcast<vec4i>(vec4u({% for j in range(0, 8, 2) %}pack4x8snorm(vec4f(x{{ j }}.{{ lanes }}, x{{ j + 1 }}.{{ lanes }}) * inverse), {% endfor %})));
  {% endfor %}
    store_row_scales(block, row, peak * {{ 1 / 127 / 16 }});  // the weights' bytes hold 16 times their level
{% else %}
  {% for j in range(8) %}
    store_rows(8u * block + {{ j }}u, row, 0u, x{{ j }});
  {% endfor %}
{% endif %}
  }
}
