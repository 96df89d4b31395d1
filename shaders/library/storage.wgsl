// Between the bits in memory and the types that kernels compute in.

// A function, because a constant expression may not be infinite or NaN.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn bfloat16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let nearest_even = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
  return select(nearest_even, 0x7fc0u, (bits & 0x7fffffffu) > 0x7f800000u);
}
