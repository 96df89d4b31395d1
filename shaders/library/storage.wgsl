// Conversions between the bits in memory and the types that kernels compute in.

fn bfloat16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let nearest_even = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
  return select(nearest_even, 0x7fc0u, (bits & 0x7fffffffu) > 0x7f800000u);
}

fn pack_halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}
