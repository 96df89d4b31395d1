// Quotients and remainders. A GPU's `/` may be a few units in the last place off, so that 21 / 7
// is not 3, and its `%` is wrong for negative integers and large quotients. Nothing here loops,
// since some drivers cap a thread's iterations.

fn normal_digits(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u; }

// What `quotient` lacks to be a / b, for normal numbers. The residue of the digits is small, so
// wrapping integers give it exactly, with or without a fused multiply-add.
fn quotient_error(a: f32, b: f32, quotient: f32) -> f32 {
  let fields = vec3u(magnitude_bits(a), magnitude_bits(b), magnitude_bits(quotient)) >> vec3u(23u);
  let aligned = normal_digits(a) << (fields.x + 150u - fields.y - fields.z);
  let residue = bitcast<i32>(aligned - normal_digits(quotient) * normal_digits(b));
  let binade = bitcast<f32>(bitcast<u32>(quotient) & 0xff800000u);
  return f32(residue) / f32(normal_digits(b)) * 0x1p-23f * binade;
}

fn divide(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 0x1p126f);  // or 1 / b would be flushed to 0
  let quotient = (a * scale) / (b * scale);
  let normal = is_normal(a) & is_normal(b) & is_normal(quotient);
  return select(quotient, quotient + quotient_error(a, b, quotient), normal);
}
