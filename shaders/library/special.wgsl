// The error and gamma functions. The polynomials without a name are minimax fits.

// erfc(x) for x from 0 up, with a small relative error.
fn erf_tail(x: f32) -> f32 {
  let near = min(x, 11.0);
  let t = 2.0 / (2.0 + near);
  let tail = 0.2740415 + t * (-1.1254712 + t * (1.4774622 + t * (-0.81553215 + t * 0.16924684)));
  let middle = 0.37409973 + t * (0.09660425 + t * (-0.18496287 + t * tail));
  return t * exp(-1.2655122 + t * (1.000024 + t * middle) - near * near);
}

fn erf(x: f32) -> f32 {
  let z = x * x;
  let tail = -0.026853813 + z * (0.0051883277 + z * (-0.00080101937 + z * 7.853861e-05));
  let near = x * (1.1283791 + z * (-0.37612626 + z * (0.112835854 + z * tail)));
  return keep_nan(x, select(copy_sign(1.0 - erf_tail(abs(x)), x), near, abs(x) < 1.0));
}

fn erfc(x: f32) -> f32 { return keep_nan(x, select(erf_tail(x), 1.0 - erf(x), x < 0.5)); }

fn erfinv(x: f32) -> f32 {
  let w = -safe_log((1.0 - x) * (1.0 + x));
  let u = w - 2.0;
  let near_tail = 0.0002146554 + u * (8.111601e-06 + u * (-4.3450814e-06 + u * 1.8126289e-07));
  let near = 1.3772151 + u * (0.2497684 + u * (-0.0019671556 + u * (-0.0016929411 + u * near_tail)));
  let v = sqrt(w) - 3.0;
  let far_tail = 0.0015022268 + v * (-5.049232e-05 + v * (-0.00032435553 + v * 0.0001190212));
  let middle = -0.0076343985 + v * (0.00568071 + v * (-0.0036065662 + v * far_tail));
  let far = 2.8329768 + v * (1.0016748 + v * (0.009446036 + v * middle));
  return x * select(w, select(far, near, w < 4.0), is_finite(w));
}

// (cos, sin) of pi * x, apart from a common sign.
fn half_turns(x: f32) -> vec2f { return unit_circle(PI * (x - round(x))); }

// Stirling's series, for a positive x. Small arguments are first moved up by 4.
fn positive_lgamma(x: f32) -> f32 {
  let small = x < 4.0;
  let y = select(x, x + 4.0, small);
  let z = 1.0 / (y * y);
  let series = (1.0 / 12.0 + z * (-1.0 / 360.0 + z * (1.0 / 1260.0))) / y;
  let moved = safe_log(x) + safe_log((x + 1.0) * (x + 2.0) * (x + 3.0));
  let result = (y - 0.5) * (safe_log(y) - 1.0) + 0.4189385332 + series - select(0.0, moved, small);
  return select(result, 0.0, (x == 1.0) | (x == 2.0));
}

fn lgamma(x: f32) -> f32 {
  let positive = positive_lgamma(abs(x));
  let reflected = log(PI) - safe_log(abs(x)) - safe_log(abs(half_turns(x).y)) - positive;
  let pole = is_infinite(x) | ((f32_rank(x) <= 0) & (floor(x) == x));
  return keep_nan(x, select(select(positive, reflected, has_sign(x)), infinity(), pole));
}

fn positive_digamma(x: f32) -> f32 {
  let small = x < 4.0;
  let y = select(x, x + 4.0, small);
  let z = 1.0 / (y * y);
  let series = 0.5 / y + z * (1.0 / 12.0 + z * (-1.0 / 120.0 + z * (1.0 / 252.0)));
  let moved = 1.0 / x + 1.0 / (x + 1.0) + 1.0 / (x + 2.0) + 1.0 / (x + 3.0);
  return safe_log(y) - series - select(0.0, moved, small);
}

fn digamma(x: f32) -> f32 {
  let point = half_turns(x);
  let reflected = positive_digamma(1.0 - x) - PI * point.x / point.y;
  let negative = select(reflected, not_a_number(), floor(x) == x);
  let result = select(positive_digamma(x), negative, has_sign(x));
  return keep_nan(x, select(result, copy_sign(infinity(), -x), is_zero(x)));
}
