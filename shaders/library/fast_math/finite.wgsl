// Replacements for Metal's fast math, where arithmetic on an infinity, or into one, is undefined.
// They pass infinities only through `select` and integer operations.

// `x` with its magnitude limited. NaN is limited too.
fn limited(x: f32, limit: f32) -> f32 {
  return copy_sign(bitcast<f32>(min(magnitude_bits(x), magnitude_bits(limit))), x);
}

fn nan_max(a: f32, b: f32) -> f32 {
  return select(select(a, b, f32_rank(b) > f32_rank(a)), not_a_number(), either_nan(a, b));
}

fn nan_min(a: f32, b: f32) -> f32 {
  return select(select(a, b, f32_rank(b) < f32_rank(a)), not_a_number(), either_nan(a, b));
}

fn safe_exp(x: f32) -> f32 {
  let beyond = select(infinity(), 0.0, has_sign(x));
  return keep_nan(x, select(exp(limited(x, 88.7228)), beyond, magnitude_bits(x) > magnitude_bits(88.7228)));
}

fn sigmoid(x: f32) -> f32 {
  return keep_nan(x, select(1.0 / (1.0 + exp(-limited(x, 87.0))), 0.0, f32_rank(x) < f32_rank(-87.0)));
}

fn gated(x: f32, gate: f32) -> f32 { return x * sigmoid(gate); }

fn exp_below(x: f32, top: f32) -> f32 {
  let half_gap = 0.5 * limited(x, 3.4028234e38) - 0.5 * limited(top, 3.4028234e38);
  let weight = select(exp(2.0 * max(half_gap, -60.0)), 0.0, is_infinite(x));
  return select(weight, not_a_number(), is_nan(x) | !is_finite(top));
}

// Attention stands -1e38 in for -inf. A finite mask stays above that, and so still outweighs it.
fn score_bias(mask: f32) -> f32 {
  let negative = select(limited(mask, 5e37), -1e38, is_infinite(mask));
  return select(mask, negative, has_sign(mask) & !is_nan(mask));
}

fn softmax_shift(peak: f32) -> f32 { return select(peak, 0.0, peak < -9e37); }
