// exp(-2 pi i * step / steps), for 0 <= step < steps <= 2^29. The nearest quarter turn is taken off
// in integers, so the axes are exact and no GPU's own sine is involved.
fn root_of_unity(step: i32, steps: i32) -> vec2f {
  let quarters = (4u * u32(step) + u32(steps) / 2u) / u32(steps);
  let x = 1.5707963267948966 * f32(4 * step - i32(quarters) * steps) / f32(steps);
  let s = x * x;
  let sine = x * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
  let cosine = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0 * (1.0 - s / 90.0))));
  let turned = select(vec2f(cosine, -sine), vec2f(-sine, -cosine), (quarters & 1u) != 0u);
  return select(turned, -turned, (quarters & 2u) != 0u);
}
