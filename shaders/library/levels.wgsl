// Quantized weights as floats. Bits set into the mantissa of a power of two give that power plus
// their value, exactly, and GPUs do this several times faster than they convert integers.
// `zero` is 0, but not to the compiler, which then masks and sets the bits in one instruction.

// The four nibbles of the low half of `word`, each less 8.
fn nibble_levels(word: u32, zero: u32) -> vec4f {
  let powers = zero + vec4u(0x4b000000u, 0x49000000u, 0x47000000u, 0x45000000u);
  let bits = (vec4u(word) & vec4u(0xfu, 0xf0u, 0xf00u, 0xf000u)) | powers;
  return bitcast<vec4f>(bits) - vec4f(8388616.0, 524296.0, 32776.0, 2056.0);
}

// The four signed bytes of `word`.
fn byte_levels(word: u32, zero: u32) -> vec4f {
  let powers = zero + vec2u(0x4b000080u, 0x47008000u).xyxy;
  let bits = (vec2u(word, word >> 16u).xxyy & vec2u(0xffu, 0xff00u).xyxy) ^ powers;
  return bitcast<vec4f>(bits) - vec2f(8388736.0, 32896.0).xyxy;
}

// The eight codes of a word of nibbles, with any `extra` bits from `high`, as bytes: the even
// weights', then the odd ones'.
fn wide_codes(word: u32, high: u32, extra: u32) -> vec2u {
  let upper = vec2u(high << 4u, high << (4u - extra)) & vec2u(((1u << extra) - 1u) * 0x10101010u);
  return (vec2u(word, word >> 4u) & vec2u(0x0f0f0f0fu)) | upper;
}

// The four weights in the low halves of such `codes`, each less `middle`.
fn wide_levels(codes: vec2u, middle: f32, zero: u32) -> vec4f {
  let powers = zero + vec2u(0x4b000000u, 0x47000000u).xxyy;
  let bits = (codes.xyxy & vec2u(0xffu, 0xff00u).xxyy) | powers;
  return bitcast<vec4f>(bits) - (vec2f(8388608.0, 32768.0).xxyy + middle);
}
