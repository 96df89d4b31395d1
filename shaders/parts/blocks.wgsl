{# The decoder for GGUF's block types, whose layout `BlockType` describes. From the one table of
   words it defines the loads that plain weights get from their two, each with the suffix `n`:

   - `load_codes(row, word)` gives four words, or with `by_words` one.
   - `fetch_scales(block, row)` asks for all else that the row's quad has in that block.
   - `finish_scales` gives each row's scale, and `finish_second` its offset, or else the scale of
     the block's second half. A weight is level * scale + offset.
   - `high_bits(fetched, word)` gives each row's high bits for that word of the block.

   `locate` is WGSL for the (quad, block) in the table, given the `quad` and `block` asked for. #}
{% macro declare_decoder(d, n="", by_words=False, locate="vec2u(quad, block)") %}
  {% if d.kind %}
    {% set kind = d.kind %}
    {% set high, scales, supers, _ = kind.starts(d.blocks) %}
    {% set planes = range(kind.high_bits) %}
fn locate{{ n }}(quad: u32, block: u32) -> vec2u { return {{ locate }}; }
fn load_codes{{ n }}(row: u32, word: u32) -> {{ "i32" if by_words else "vec4i" }} {
  let at = locate{{ n }}(row / 4u, word / {{ d.bits }}u);
  return load_word{{ "s" if not by_words }}{{ n }}(at.x, (row % 4u * {{ d.blocks }}u + at.y) * {{ d.bits }}u + word % {{ d.bits }}u);
}
struct Fetched_scales{{ n }} { block: u32, scales: vec4i, {{ "supers: vec4i, " if kind.has_supers }}{% for plane in planes %}high{{ plane }}: vec4i, {% endfor %}}
fn fetch_scales{{ n }}(block: u32, row: u32) -> Fetched_scales{{ n }} {
  let at = locate{{ n }}(row / 4u, block);
  return Fetched_scales{{ n }}(at.y,
    load_words{{ n }}(at.x, 4u * ({{ scales }}u + at.y / {{ 4 // kind.scale_bytes }}u)),
    {{ "load_words%s(at.x, 4u * (%du + at.y / 8u))," % (n, supers) if kind.has_supers }}
    {% for plane in planes %}
    load_words{{ n }}(at.x, 4u * ({{ high + plane }}u + at.y * {{ kind.high_bits }}u)),
    {% endfor %}
  );
}
// One row's scale, and its second factor.
fn factors{{ n }}(fetched: Fetched_scales{{ n }}, lane: u32) -> vec2f {
  let own = bitcast<u32>(fetched.scales[lane]){{ " >> (fetched.block % 2u * 16u)" if kind.scale_bytes == 2 }};
    {% if kind.has_supers %}
  let pair = byte_levels(own, {{ zero }}).xy * unpack2x16float(bitcast<u32>(fetched.supers[lane]));
    {% else %}
  let pair = unpack2x16float(own){{ ".xx" if not kind.has_offsets }};
    {% endif %}
    {% if kind.has_offsets %}
  // Levels count from the middle code.
  return vec2f(pair.x, {{ 2 ** (kind.bits - 1) }}.0 * pair.x {{ "-" if kind.has_supers else "+" }} pair.y);
    {% else %}
  return pair;
    {% endif %}
}
    {% for name, axis in [("scales", "x"), ("second", "y")] %}
fn finish_{{ name }}{{ n }}(fetched: Fetched_scales{{ n }}) -> vec4f {
  return vec4f({% for lane in range(4) %}factors{{ n }}(fetched, {{ lane }}u).{{ axis }}, {% endfor %});
}
    {% endfor %}
    {% if planes %}
fn high_bits{{ n }}(fetched: Fetched_scales{{ n }}, word: u32) -> vec4u {
  let plane = {{ "select(fetched.high0, fetched.high1, word >= 2u)" if kind.high_bits == 2 else "fetched.high0" }};
  return bitcast<vec4u>(plane) >> vec4u(word * {{ 2 * kind.high_bits }}u % 8u);
}
    {% endif %}
  {% endif %}
{% endmacro %}
