{# Rows of a matrix in one of GGUF's block types, as an embedding reads them. A thread decodes one
   word of codes. #}
{% from "parts/blocks.wgsl" import declare_decoder with context %}
{% from "parts/quantized.wgsl" import levels with context %}
{% set d, words = decoder, decoder.blocks * decoder.bits %}
{{ declare_decoder(d, by_words=True) }}

fn body(group: u32, thread: u32) {
  let place = (64u * group + thread) / {{ words }}u;
  let word = (64u * group + thread) % {{ words }}u;
  if (place < {{ count }}) {
    let row = u32(load_indices(place));
    let codes = bitcast<u32>(load_codes(row, word));
    let fetched = fetch_scales(word / {{ d.bits }}u, row);
    let pair = factors(fetched, row % 4u);
    let scale = {{ "pair[word % 4u / 2u]" if d.has_halves else "pair.x" }};
  {% for half in range(8 // d.bits) %}
    store_y(place, word * {{ 32 // d.bits }}u + {{ 4 * half }}u, {{ levels(d, "codes", half, "high_bits(fetched, word % 4u)[row % 4u]") }} * scale{{ " + pair.y" if d.has_offsets }});
  {% endfor %}
  }
}
