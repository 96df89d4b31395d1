// floor(a * b / c) for a, b >= 0, also where the product overflows; it must stay below 2^50.
// The float estimate is close enough for the wrapped remainder to be the true one.
fn scaled_floor(a: i32, b: i32, c: i32) -> i32 {
  let divisor = max(c, 1);
  let estimate = i32(min(f32(a) * f32(b) / f32(divisor), 2147483520.0));
  let rest = a * b - estimate * divisor;
  return estimate + select(~(~min(rest, -1) / divisor), max(rest, 0) / divisor, rest >= 0);
}
