// Circular functions. WGSL's own promise only three digits, and only for angles up to pi.

const PI = 3.141592653589793;
const HALF_PI = 1.5707963267948966;

// An angle as quarter turns, of which the last two bits count, and a rest within pi / 4.
struct ReducedAngle { quarters: u32, rest: f32 }

// The 96 bits of 2 / pi that start `position` - 32 places after the point, the highest word first.
fn two_over_pi(position: u32) -> vec3u {
  var words = vec4u(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
  words = select(words, vec4u(words.yzw, 0xf534ddc0u), position >= 32u);
  words = select(words, vec4u(words.yzw, 0xdb629599u), position >= 64u);
  words = select(words, vec4u(words.yzw, 0x3c439041u), position >= 96u);
  words = select(words, vec4u(words.yzw, 0xfe5163abu), position >= 128u);
  let bits = vec3u(position & 31u);
  return (words.xyz << bits) | ((words.yzw >> vec3u(1u)) >> (31u - bits));
}

// Reduces |x|, in integers: that is exact for any size, and compilers cannot reorder it.
fn reduce_angle(x: f32) -> ReducedAngle {
  let digits = normal_digits(x);
  let window = two_over_pi((magnitude_bits(x) >> 23u) - 120u);
  let ends = vec2u(u32_product(digits, window.z).y, digits * window.x);
  let quarters = i64_add(u32_product(digits, window.y), ends);  // with 62 bits after the point
  let fraction = u64_shift_left(quarters, 2u);
  let rest = negate_if(u64_roughly(i64_abs(fraction)), i64_is_negative(fraction));
  let small = abs(x) < 0.75;
  let angle = select(rest * (HALF_PI * 0x1p-64f), abs(x), small);
  let count = select((quarters.y + 0x20000000u) >> 30u, 0u, small);
  return ReducedAngle(count, select(not_a_number(), angle, is_finite(x)));
}

// (cos x, sin x)
fn unit_circle(x: f32) -> vec2f {
  let angle = reduce_angle(x);
  let z = angle.rest * angle.rest;
  let series = vec2f(1.0) + z * (vec2f(-1.0 / 2.0, -1.0 / 6.0) + z * (vec2f(1.0 / 24.0, 1.0 / 120.0)
    + z * (vec2f(-1.0 / 720.0, -1.0 / 5040.0) + z * vec2f(1.0 / 40320.0, 1.0 / 362880.0))));
  let near = vec2f(series.x, series.y * angle.rest);
  let turned = select(near, vec2f(-near.y, near.x), (angle.quarters & 1u) != 0u);
  let opposite = (angle.quarters & 2u) != 0u;
  return vec2f(negate_if(turned.x, opposite), negate_if(turned.y, opposite != has_sign(x)));
}

fn safe_cos(x: f32) -> f32 { return unit_circle(x).x; }

fn safe_sin(x: f32) -> f32 { return unit_circle(x).y; }

fn safe_tan(x: f32) -> f32 {
  let point = unit_circle(x);
  return point.y / point.x;
}

fn safe_atan2(y: f32, x: f32) -> f32 {
  let low = min(magnitude_bits(x), magnitude_bits(y));
  let high = max(magnitude_bits(x), magnitude_bits(y));
  let t = select(divide(bitcast<f32>(low), bitcast<f32>(high)), f32(low != 0u), low == high);
  let z = t * t;
  let tail = -0.07580576 + z * (0.043553516 + z * (-0.016581168 + z * 0.0029745866));
  let series = -0.33333167 + z * (0.19994137 + z * (-0.14214209 + z * (0.106789395 + z * tail)));
  let octant = select(t + t * z * series, 0.0, low == 0u);
  let quadrant = select(octant, HALF_PI - octant, magnitude_bits(y) > magnitude_bits(x));
  let half = select(quadrant, PI - quadrant, has_sign(x));
  return select(copy_sign(half, y), not_a_number(), high > INFINITY_BITS);
}

// The other side of a right triangle whose hypotenuse is 1.
fn other_leg(x: f32) -> f32 { return safe_sqrt((1.0 - x) * (1.0 + x)); }
