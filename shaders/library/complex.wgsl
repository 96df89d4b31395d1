// complex64 as (real, imaginary).

fn complex_mul(a: vec2f, b: vec2f) -> vec2f {
  return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// Smith's method, which squares nothing and so does not overflow early.
fn complex_div(a: vec2f, b: vec2f) -> vec2f {
  let swap = abs(b.y) > abs(b.x);
  let top = select(a, vec2f(a.y, -a.x), swap);
  let bottom = select(b, vec2f(b.y, -b.x), swap);
  let by_zero = is_zero(bottom.x);
  let slope = select(divide(bottom.y, bottom.x), 0.0, by_zero);
  let size = select(bottom.x + bottom.y * slope, 0.0, by_zero);
  let turned = select(vec2f(top.x + top.y * slope, top.y - top.x * slope), top, by_zero);
  return vec2f(divide(turned.x, size), divide(turned.y, size));
}

fn complex_exp(a: vec2f) -> vec2f {
  let point = safe_exp(a.x) * unit_circle(a.y);
  return vec2f(point.x, select(point.y, a.y, is_zero(a.y)));
}
