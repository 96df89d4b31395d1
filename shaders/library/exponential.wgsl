// Logarithms, exponentials and powers.

const LN_2 = 0.6931471805599453;

// log((1 + s) / (1 - s)), for |s| up to 0.172.
fn log_of_ratio(s: f32) -> f32 {
  let z = s * s;
  return s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

// (n, r) such that |x| = 2^n * e^r, with a whole n and a small r. The built-in `log` has an
// absolute error, which swamps its result near 1.
fn log_parts(x: f32) -> vec2f {
  let parts = float_parts(x);
  let high = parts.digits > 0xb504f3u;  // the square root of 2
  let one = select(0x800000, 0x1000000, high);
  let ratio = f32(i32(parts.digits) - one) / f32(i32(parts.digits) + one);
  return vec2f(f32(parts.exponent + 23 + i32(high)), log_of_ratio(ratio));
}

// `result` where x is positive and finite, and elsewhere what any logarithm gives.
fn log_domain(x: f32, result: f32) -> f32 {
  let positive = select(x, result, is_finite(x));
  return select(select(positive, not_a_number(), has_sign(x)), -infinity(), is_zero(x));
}

fn safe_log(x: f32) -> f32 {
  let parts = log_parts(x);
  return log_domain(x, parts.x * LN_2 + parts.y);
}
