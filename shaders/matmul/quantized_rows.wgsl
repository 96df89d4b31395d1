{# Lays out four rows of x for `quantized_tiled.wgsl`, after their RMS norm if there is one.

   With `int8`, a block of 32 becomes 10 words: 8 of int8 values, then one for outliers, then the
   scale. Language models have a few activations far larger than the rest, which would leave those
   only a few levels. So the word with the largest value has a second digit, worth 32 of the
   first, and the scale's lowest bits say which word that is. #}
{% from "parts/experts.wgsl" import source_row with context %}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place %}
{% set lanes, bits, high_first = threads // 4, decoder.bits, decoder.high_first %}
{{ declare_fold("squares", along_k, "f32", "plus") if norm }}

fn body(group: u32, thread: u32) {
  let place = 4u * group + thread % 4u;
  let row = {{ source_row("min(place, %s - 1u)" % M) }};
{% if norm %}
  var square = 0.0;
  for (var block = thread / 4u; block < {{ blocks }}; block += {{ lanes }}u) {
  {% for j in range(8) %}
    let x{{ j }} = load_x(row, 4u * (block + {{ j }}u * {{ blocks }}));
  {% endfor %}
    square += {% for j in range(8) %}{{ " + " if j }}dot(x{{ j }}, x{{ j }}){% endfor %};
  }
{{ fold_in_place("squares", along_k, ["square"]) }}
  let factor = inverseSqrt(square / f32(32u * {{ blocks }}) + {{ epsilon }});
{% endif %}
  for (var block = thread / 4u; block < {{ blocks }}; block += {{ lanes }}u) {
{% for j in range(8) %}
    let x{{ j }} = load_x(row, 32u * block + {{ 4 * j }}u){{ " * factor * load_gain(32u * block + %du)" % (4 * j) if norm }};
{% endfor %}
{% if int8 %}
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    var largest = 0u;
    var second = 0u;
    var which = 0u;
    var outliers = vec4f();
  {% for j in range(8) %}
    {# The first four words meet the weights' low nibbles, and the others the high ones. #}
    {% set pick = "yw" if (j >= 4) != high_first else "xz" %}
    let word{{ j }} = vec4f(x{{ j % 4 * 2 }}.{{ pick }}, x{{ j % 4 * 2 + 1 }}.{{ pick }});
    {
      let bits = bitcast<vec4u>(word{{ j }}) & vec4u(0x7fffffffu);
      let peak = max(max(bits.x, bits.y), max(bits.z, bits.w));
      second = max(second, min(largest, peak));
      if (peak > largest) { largest = peak; which = {{ j }}u; outliers = word{{ j }}; }
    }
  {% endfor %}
    let range = bitcast<f32>(max(second, bitcast<u32>(bitcast<f32>(largest) / 32.0)));
    let inverse = 1.0 / max(range, 1e-37);
    let upper = round(outliers * inverse * (127.0 / 32.0)) / 127.0;
  {% for j in range(8) %}
    store_rows(10u * block + {{ j }}u, place, bitcast<i32>(pack4x8snorm(word{{ j }} * inverse - select(vec4f(), 32.0 * upper, which == {{ j }}u))));
  {% endfor %}
    store_rows(10u * block + 8u, place, bitcast<i32>(pack4x8snorm(upper)));
    let scale = range * {{ 1 / 127 / 16 }};  // the weights' bytes hold 16 times their level
    store_rows(10u * block + 9u, place, bitcast<i32>((bitcast<u32>(scale) & ~7u) | which));
{% else %}
    // First what meets the first weight of each word, then the second, and so on.
  {% for k in range(32) %}
    store_rows(32u * block + {{ k % (32 // bits) * bits + k // (32 // bits) }}u, place, bitcast<i32>(x{{ k // 4 }}[{{ k % 4 }}]));
  {% endfor %}
{% endif %}
  }
}
