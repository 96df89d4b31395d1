// Logarithms, exponentials and powers.

const LN_2 = 0.6931471805599453;

// log(1 + x), for x from -0.293 to 0.415, by the series in s = x / (2 + x). Only a small term has
// s as a factor, so a GPU's inexact division seldom reaches the result's last place.
fn log_near_one(x: f32) -> f32 {
  let s = x / (2.0 + x);
  let z = s * s;
  let tail = z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0))));
  let half_square = 0.5 * x * x;
  return x - (half_square - s * (half_square + tail));
}

// (n, r) such that |x| = 2^n * e^r, with a whole n and a small r. The built-in `log` has an
// absolute error, which swamps its result near 1.
fn log_parts(x: f32) -> vec2f {
  let parts = float_parts(x);
  let high = parts.digits > 0xb504f3u;  // the square root of 2
  let one = select(0x800000, 0x1000000, high);
  let excess = f32(i32(parts.digits) - one) * select(0x1p-23f, 0x1p-24f, high);
  return vec2f(f32(parts.exponent + 23 + i32(high)), log_near_one(excess));
}

// `result` where x is positive and finite, and elsewhere what any logarithm gives.
fn log_domain(x: f32, result: f32) -> f32 {
  let positive = select(x, result, is_finite(x));
  return select(select(positive, not_a_number(), has_sign(x)), -infinity(), is_zero(x));
}

// Models truncate quotients of logarithms, as for T5's position buckets, so the last place counts.
// The leading 16 bits of ln 2 are multiplied as integers, which is exact and which no compiler
// joins with the rest again. So the logarithm of a power of two is correctly rounded.
fn safe_log(x: f32) -> f32 {
  let parts = log_parts(x);
  let leading = f32(i32(parts.x) * 45426) * 0x1p-16f;
  return log_domain(x, leading + (parts.x * 1.4286068203e-6 + parts.y));
}

fn safe_log2(x: f32) -> f32 {
  let parts = log_parts(x);
  return log_domain(x, parts.x + parts.y / LN_2);
}

// Powers of ten give whole numbers, so that digits can be counted with `floor`.
fn safe_log10(x: f32) -> f32 {
  let rough = safe_log(x) * 0.4342944819032518;
  let whole = round(rough);
  let power = whole_power(10.0, u32(clamp(abs(whole), 0.0, 38.0)));
  return select(rough, whole, is_finite(rough) & (x == select(power, divide(1.0, power), x < 1.0)));
}

// Whether x * x vanishes beside x. Halving such a number could make it subnormal, and so 0.
fn is_negligible(x: f32) -> bool { return magnitude_bits(x) < bitcast<u32>(0x1p-25f); }

fn log1p(x: f32) -> f32 {
  let small = magnitude_bits(x) < bitcast<u32>(0.29f);
  let result = select(safe_log(1.0 + x), log_near_one(x), small);
  return select(result, x, is_negligible(x));
}

fn safe_exp(x: f32) -> f32 { return keep_nan(x, exp(x)); }

fn expm1(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
  return keep_nan(x, select(exp(x) - 1.0, series, abs(x) < 0.35));
}

// A square root that is exact for perfect squares, which the built-in `sqrt` need not be.
fn safe_sqrt(x: f32) -> f32 {
  let root = sqrt(x);
  let refined = select(root, root + 0.5 * quotient_error(x, root, root), is_normal(x));
  return select(refined, not_a_number(), f32_rank(x) < 0);
}

fn safe_hypot(a: f32, b: f32) -> f32 {
  let count = f32_exponent(max(abs(a), abs(b)));
  let scaled = vec2f(f32_ldexp(a, -count), f32_ldexp(b, -count));
  let size = f32_ldexp(safe_sqrt(dot(scaled, scaled)), count);
  return select(size, infinity(), is_infinite(a) | is_infinite(b));
}

// One step of a power by repeated squaring, on (result, square).
fn power_step(state: vec2f, bit: u32) -> vec2f {
  return vec2f(select(state.x, state.x * state.y, bit != 0u), state.y * state.y);
}

// x^count by repeated squaring, for a count below 64.
fn whole_power(x: f32, count: u32) -> f32 {
  let low = power_step(power_step(power_step(vec2f(1.0, x), count & 1u), count & 2u), count & 4u);
  return power_step(power_step(power_step(low, count & 8u), count & 16u), count & 32u).x;
}

// |a|^b for a finite a other than 0. The large part of b * log2(a) is formed exactly, from the
// leading digits of b, since its rounding error would be the result's relative error.
fn general_power(a: f32, b: f32) -> f32 {
  let parts = log_parts(a);
  let fraction = parts.y / LN_2;
  let rough = b * (parts.x + fraction);
  let whole = round(clamp(rough, -200.0, 200.0));
  let leading = bitcast<f32>(bitcast<u32>(b) & 0xfffff000u);
  let rest = fma(leading, parts.x, -whole) + fma(b - leading, parts.x, b * fraction);
  return f32_ldexp(select(exp2(rest), 1.0, abs(rough) >= 200.0), i32(whole));
}

fn safe_pow(a: f32, b: f32) -> f32 {
  if is_zero(b) | (bitcast<u32>(a) == bitcast<u32>(1.0f)) { return 1.0; }
  if either_nan(a, b) { return not_a_number(); }
  let is_whole = floor(b) == b;
  if !is_whole & is_finite(a) & (f32_rank(a) < 0) { return not_a_number(); }
  let flip = has_sign(a) & is_whole & (floor(b * 0.5) != b * 0.5);
  if abs(a) == 1.0 { return negate_if(1.0, flip); }
  if is_zero(a) | is_infinite(a) | is_infinite(b) {
    return negate_if(select(0.0, infinity(), (abs(a) > 1.0) != has_sign(b)), flip);
  }
  if b == 0.5 { return safe_sqrt(a); }
  let product = whole_power(a, u32(min(abs(b), 64.0)));
  if is_whole & (abs(b) < 64.0) & is_normal(product) {
    return select(product, divide(1.0, product), has_sign(b));
  }
  return negate_if(general_power(a, b), flip);
}

fn safe_tanh(x: f32) -> f32 {
  let z = x * x;
  let series = 1.0 + z * (-1.0 / 3.0 + z * (2.0 / 15.0 + z * (-17.0 / 315.0 + z * 0.0211)));
  let far = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 10.0)) + 1.0);
  return keep_nan(x, select(copy_sign(far, x), x * series, abs(x) < 0.3));
}

// Halving inside the exponent keeps the last finite results from overflowing.
fn safe_sinh(x: f32) -> f32 {
  let grown = expm1(abs(x));
  let near = 0.5 * (grown + grown / (grown + 1.0));
  return keep_nan(x, copy_sign(select(exp(abs(x) - LN_2), near, abs(x) < 10.0), x));
}

fn safe_cosh(x: f32) -> f32 {
  return keep_nan(x, select(exp(abs(x) - LN_2), 0.5 * (exp(x) + exp(-x)), abs(x) < 10.0));
}

fn safe_asinh(x: f32) -> f32 {
  let near = log1p(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
  return keep_nan(x, copy_sign(select(safe_log(abs(x)) + LN_2, near, abs(x) < 1e4), x));
}

fn safe_acosh(x: f32) -> f32 {
  let excess = x - 1.0;
  let result = select(safe_log(x) + LN_2, log1p(excess + sqrt(excess * (x + 1.0))), x < 1e4);
  return keep_nan(x, select(result, not_a_number(), x < 1.0));
}

fn safe_atanh(x: f32) -> f32 { return select(0.5 * (log1p(x) - log1p(-x)), x, is_negligible(x)); }
