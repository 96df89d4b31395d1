// Interpolation weights, by a sample's distance, and the coordinates of `grid_sample`.

fn linear_weight(distance: f32) -> f32 { return keep_nan(distance, max(1.0 - abs(distance), 0.0)); }

fn cubic_weight(distance: f32, a: f32) -> f32 {
  let x = abs(distance);
  let near = ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0;
  let far = ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a;
  return keep_nan(distance, select(select(near, far, x > 1.0), 0.0, x >= 2.0));
}

// Clamps a coordinate into the image. NaN becomes 0.
fn clip_coordinate(x: f32, size: f32) -> f32 {
  return select(clamp(x, 0.0, size - 1.0), 0.0, is_nan(x));
}

// Folds `x` into [low, low + span], as between two mirrors.
fn mirror(x: f32, low: f32, span: f32) -> f32 {
  let period = max(2.0 * span, 1.0);
  let distance = abs(x - low);
  let phase = abs(distance - period * floor(distance / period));
  return keep_nan(x, min(phase, abs(period - phase)) + low);
}

// A whole coordinate as an index; -1 if it lies outside.
fn sample_index(x: f32, size: f32) -> i32 {
  return select(-1, i32(x), is_finite(x) & (x >= 0.0) & (size > x));
}
