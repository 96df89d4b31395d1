// Floats as 16-bit multiples of a shared unit, in two int8 digits: 256 * high + low.

// The largest magnitude's bits. Unlike `max` on floats, this keeps a NaN.
fn peak_bits(x: vec4f) -> u32 {
  let bits = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// The unit in which that peak has a high digit of 127. The floor keeps its inverse finite.
fn digit_unit(peak: u32) -> f32 { return bitcast<f32>(max(peak, 0x0c000000u)) * (1.0 / 32512.0); }

// The packed high digits of four values, then their low ones.
fn two_digits(x: vec4f, per_unit: f32) -> vec2u {
  // Adding 1.5 * 2^23 leaves the rounded value in the low bits; a further 128 centres the low digit.
  let bits = bitcast<vec4u>(fma(x, vec4f(per_unit), vec4f(12583040.0)));
  let pairs = (bits.xy & vec2u(0xffffu)) | (bits.zw << vec2u(16u));
  let even = vec2u(pairs.x >> 8u, pairs.x) & vec2u(0x00ff00ffu);
  let odd = vec2u(pairs.y, pairs.y << 8u) & vec2u(0xff00ff00u);
  return (even | odd) ^ vec2u(0u, 0x80808080u);
}

fn digit_sum(digits: vec2u) -> i32 {
  return 256 * dot4I8Packed(digits.x, 0x01010101u) + dot4I8Packed(digits.y, 0x01010101u);
}

// Eight int8 codes times the high digits of eight values, and times their low ones.
fn digit_dots(codes: vec2u, digits: vec4u) -> vec2i {
  return vec2i(
    dot4I8Packed(codes.x, digits.x) + dot4I8Packed(codes.y, digits.z),
    dot4I8Packed(codes.x, digits.y) + dot4I8Packed(codes.y, digits.w),
  );
}

fn digit_value(dots: vec2i) -> f32 { return f32(256 * dots.x + dots.y); }
