// f32 as IEEE 754 has it. Shader compilers assume that NaN and infinity never occur, and GPUs
// flush subnormals, so whatever must notice such values looks at the bits.

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const SMALLEST_NORMAL_BITS = 0x00800000u;

// Browsers refuse a constant that is not finite; a `let` is never a constant.
fn infinity() -> f32 {
  let bits = INFINITY_BITS;
  return bitcast<f32>(bits);
}

fn not_a_number() -> f32 {
  let bits = 0x7fc00000u;
  return bitcast<f32>(bits);
}

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN_BIT; }

fn is_nan(x: f32) -> bool { return magnitude_bits(x) > INFINITY_BITS; }

fn is_infinite(x: f32) -> bool { return magnitude_bits(x) == INFINITY_BITS; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < INFINITY_BITS; }

fn is_zero(x: f32) -> bool { return magnitude_bits(x) == 0u; }

fn is_normal(x: f32) -> bool {
  return magnitude_bits(x) - SMALLEST_NORMAL_BITS < INFINITY_BITS - SMALLEST_NORMAL_BITS;
}

fn has_sign(x: f32) -> bool { return bitcast<i32>(x) < 0; }

fn either_nan(a: f32, b: f32) -> bool {
  return max(magnitude_bits(a), magnitude_bits(b)) > INFINITY_BITS;
}

fn copy_sign(x: f32, signed: f32) -> f32 {
  return bitcast<f32>(magnitude_bits(x) | (bitcast<u32>(signed) & SIGN_BIT));
}

fn negate_if(x: f32, flip: bool) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) ^ select(0u, SIGN_BIT, flip));
}

// `result`, unless `x` is NaN.
fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }

fn nan_max(a: f32, b: f32) -> f32 { return select(max(a, b), not_a_number(), either_nan(a, b)); }

fn nan_min(a: f32, b: f32) -> f32 { return select(min(a, b), not_a_number(), either_nan(a, b)); }

// An integer that orders as the number does. Both zeros give 0.
fn f32_rank(x: f32) -> i32 {
  let size = i32(magnitude_bits(x));
  return select(size, -size, has_sign(x));
}

fn f32_equal(a: f32, b: f32) -> bool { return (f32_rank(a) == f32_rank(b)) & !is_nan(a); }

// A finite magnitude as digits * 2^exponent.
struct FloatParts { digits: u32, exponent: i32 }

// The digits are in [2^23, 2^24), for subnormals too, or 0.
fn float_parts(x: f32) -> FloatParts {
  let field = magnitude_bits(x) >> 23u;
  let digits = (bitcast<u32>(x) & 0x7fffffu) | select(0x800000u, 0u, field == 0u);
  let shift = countLeadingZeros(digits) - 8u;
  return FloatParts(digits << shift, i32(max(field, 1u)) - 150 - i32(shift));
}

// x / 2^count, for a count from 1 up, rounded to nearest with ties to even.
fn shift_rounding(x: u32, count: u32) -> u32 {
  let bits = min(count, 32u) - 1u;
  let halves = select(x >> bits, 0u, count > 32u);
  let beyond = (halves << bits) != x;
  return (halves >> 1u) + (halves & (u32(beyond) | (halves >> 1u)) & 1u);
}

// The f32 nearest to digits * 2^exponent.
fn float_from_parts(digits: u32, exponent: i32) -> f32 {
  let zeros = countLeadingZeros(digits);
  let field = exponent + 158 - i32(zeros);
  let rounded = shift_rounding(digits << (zeros & 31u), u32(max(9 - field, 8)));
  let bits = min((u32(clamp(field, 1, 255) - 1) << 23u) + rounded, INFINITY_BITS);
  return bitcast<f32>(select(bits, 0u, digits == 0u));
}

// Rounds on the bits, because drivers optimize a pack and an unpack away.
fn round_to_f16(x: f32) -> f32 {
  let size = magnitude_bits(x);
  let normal = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
  let subnormal = bitcast<u32>(round(abs(x) * 0x1p24f) * 0x1p-24f);
  let finite = select(normal, subnormal, size < 0x38800000u);
  let bits = select(finite, max(size, INFINITY_BITS), size >= 0x477ff000u);
  return bitcast<f32>(bits | (bitcast<u32>(x) & SIGN_BIT));
}

fn round_to_bf16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u;
  return select(bitcast<f32>(rounded), not_a_number(), is_nan(x));
}

// Out of range gives the lowest integer, as on x86.
fn i32_from_f32(x: f32) -> i32 {
  return select(i32(-0x80000000), i32(x), magnitude_bits(x) < 0x4f000000u);
}

fn f32_sign(x: f32) -> f32 { return select(f32(clamp(f32_rank(x), -1, 1)), 0.0, is_nan(x)); }

// x * 2^count, with no overflow on the way.
fn f32_ldexp(x: f32, count: i32) -> f32 {
  let parts = float_parts(x);
  let size = float_from_parts(parts.digits, parts.exponent + clamp(count, -512, 512));
  return select(x, copy_sign(size, x), is_finite(x));
}

// The n such that |x| / 2^n is in [0.5, 1); 0 where there is none.
fn f32_exponent(x: f32) -> i32 {
  return select(0, float_parts(x).exponent + 24, is_finite(x) & !is_zero(x));
}

fn f32_next_after(a: f32, b: f32) -> f32 {
  let rank = f32_rank(a) + select(-1, 1, f32_rank(a) < f32_rank(b));
  let next = copy_sign(bitcast<f32>(abs(rank)), select(a, b, is_zero(a)));
  return select(select(next, b, f32_equal(a, b)), not_a_number(), either_nan(a, b));
}

// x, in a form that the compiler cannot see through. `zero` must be run-time data.
fn hidden(x: f32, zero: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ bitcast<u32>(zero)); }

fn plus(a: f32, b: f32) -> f32 { return a + b; }
fn plus4(a: vec4f, b: vec4f) -> vec4f { return a + b; }
