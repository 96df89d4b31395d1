// Activations. They run in the epilogues of matmuls, so they are short and do not branch.
// Each is right for any finite input, and passes NaN on.

// Read as integers, the negative numbers lie below every NaN.
fn relu(x: f32) -> f32 { return select(x, 0.0, bitcast<i32>(x) <= -0x800000); }

fn sigmoid(x: f32) -> f32 { return keep_nan(x, 1.0 / (1.0 + exp(-x))); }

// x * sigmoid(gate); NaN passes through the product.
fn gated(x: f32, gate: f32) -> f32 { return x / (1.0 + exp(-gate)); }

// The polynomial is a minimax fit to the logarithm of the normal distribution's tail.
fn gelu(x: f32) -> f32 {
  let t = min(abs(x), 15.0);
  let high = -0.05302805 + t * (0.0078238975 + t * (-0.0006895124 + t * 2.3887897e-05));
  let tail = exp2(t * (-1.1511219 + t * (-0.45904136 + t * high)) - 1.0);
  return x * select(1.0 - tail, tail, has_sign(x));
}

fn gelu_tanh(x: f32) -> f32 { return gated(x, x * (1.5957691216 + 0.0713548163 * x * x)); }

fn hard_gate(x: f32) -> f32 { return saturate(x * (1.0 / 6.0) + 0.5); }

// log(1 + e^x)
fn softplus(x: f32) -> f32 {
  let small = exp(-abs(x));
  let s = small / (2.0 + small);  // up to 1/3, which takes a longer series than `log_near_one`
  let z = s * s;
  let tail = 2.0 / 7.0 + z * (2.0 / 9.0 + z * 0.2);
  return relu(x) + s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * tail)));
}

fn mish(x: f32) -> f32 {
  let grown = exp(min(x, 20.0));
  let n = grown * (grown + 2.0);
  return x * (n / (n + 2.0));
}

// What softmax subtracts: the running maximum, or 0 while every score so far is masked.
fn softmax_shift(peak: f32) -> f32 { return select(peak, 0.0, bitcast<u32>(peak) == 0xff800000u); }

// A softmax's weight for `x`, in a row whose maximum is `top`.
fn exp_below(x: f32, top: f32) -> f32 { return exp(x - top); }

// What attention adds to a score for this element of its mask.
fn score_bias(mask: f32) -> f32 { return mask; }

fn score_biases(mask: vec4f) -> vec4f {
  return vec4f(score_bias(mask.x), score_bias(mask.y), score_bias(mask.z), score_bias(mask.w));
}
