// Quotients and remainders. A GPU's `/` may be a few units in the last place off, so that 21 / 7
// is not 3, and its `%` is wrong for negative integers and large quotients. Nothing here loops,
// since some drivers cap a thread's iterations.

fn normal_digits(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u; }

// a / b - quotient, for normal numbers. The mantissas' residue is small, so wrapping integers give
// it exactly, with or without a fused multiply-add.
fn quotient_error(a: f32, b: f32, quotient: f32) -> f32 {
  let fields = vec3u(magnitude_bits(a), magnitude_bits(b), magnitude_bits(quotient)) >> vec3u(23u);
  let aligned = normal_digits(a) << ((fields.x + 150u - fields.y - fields.z) & 31u);
  let residue = bitcast<i32>(aligned - normal_digits(quotient) * normal_digits(b));
  let binade = bitcast<f32>(bitcast<u32>(quotient) & 0xff800000u);
  return f32(residue) / f32(normal_digits(b)) * 0x1p-23f * binade;
}

fn divide(a: f32, b: f32) -> f32 {
  let scale = select(1.0, 0.25, abs(b) > 0x1p126f);  // or 1 / b would be flushed to 0
  let quotient = (a * scale) / (b * scale);
  let normal = is_normal(a) & is_normal(b) & is_normal(quotient);
  // Compilers fold x / x to 1, also for zero and infinity.
  let undefined = (magnitude_bits(a) == magnitude_bits(b)) & (is_zero(a) | !is_finite(a));
  let special = select(quotient, not_a_number(), undefined);
  return select(special, quotient + quotient_error(a, b, quotient), normal);
}

// x * y % m, for numbers below 2^24. A float estimates the quotient, and integers correct it.
fn product_modulo(x: u32, y: u32, m: u32) -> u32 {
  let estimate = u32(f32(x) * f32(y) / f32(m));
  return (x * y - estimate * m + 32u * m) % m;
}

// 2^count % m, for a count below 512 and an m in [2^23, 2^24).
fn power_of_two_modulo(count: u32, m: u32) -> u32 {
  var power = (1u << (count >> 4u)) % m;
  power = (product_modulo(power, power, m) << ((count >> 3u) & 1u)) % m;
  power = (product_modulo(power, power, m) << ((count >> 2u) & 1u)) % m;
  power = (product_modulo(power, power, m) << ((count >> 1u) & 1u)) % m;
  return (product_modulo(power, power, m) << (count & 1u)) % m;
}

// The exact remainder of a / b, with the sign of a.
fn f32_fmod(a: f32, b: f32) -> f32 {
  if !is_finite(a) | is_nan(b) | is_zero(b) { return not_a_number(); }
  if magnitude_bits(a) < magnitude_bits(b) { return a; }
  let x = float_parts(a);
  let y = float_parts(b);
  let gap = u32(x.exponent - y.exponent);
  var rest = (x.digits << min(gap, 8u)) % y.digits;
  if gap > 8u { rest = product_modulo(x.digits, power_of_two_modulo(gap, y.digits), y.digits); }
  return copy_sign(float_from_parts(rest, y.exponent), a);
}

// Whether rounding down differs from rounding toward zero, given fmod's remainder.
fn f32_floor_differs(rest: f32, b: f32) -> bool {
  return !is_zero(rest) & (has_sign(rest) != has_sign(b));
}

fn f32_remainder(a: f32, b: f32) -> f32 {
  let rest = f32_fmod(a, b);
  return select(rest, rest + b, f32_floor_differs(rest, b));
}

// Floor division that agrees with the remainder, so it is not floor(a / b): 1.0 // 0.1 is 9.
fn f32_floor_divide(a: f32, b: f32) -> f32 {
  let rest = select(f32_fmod(a, b), 0.0, is_zero(b));
  let quotient = divide(a - rest, b) - f32(f32_floor_differs(rest, b));
  let whole = floor(quotient);
  let nearest = whole + f32(is_finite(quotient) & (quotient - whole > 0.5));
  return negate_if(abs(nearest), has_sign(a) != has_sign(b));
}

struct I32Division { quotient: i32, rest: i32 }

fn i32_trunc_divide(a: i32, b: i32) -> I32Division {
  let size = bitcast<i32>(bitcast<u32>(abs(a)) / bitcast<u32>(abs(b)));
  let quotient = select(size, -size, (a ^ b) < 0);
  return I32Division(quotient, a - quotient * b);
}

fn i32_floor_divide(a: i32, b: i32) -> I32Division {
  let d = i32_trunc_divide(a, b);
  let differs = (d.rest != 0) & ((d.rest ^ b) < 0);
  return I32Division(d.quotient - i32(differs), d.rest + select(0, b, differs));
}

struct I64Division { quotient: vec2u, rest: vec2u }

fn u64_roughly(a: vec2u) -> f32 { return f32(a.y) * 0x1p32f + f32(a.x); }

// One step of long division by a float estimate. The estimate is never too high, and is low by at
// most 2^-18 of itself.
fn u64_divide_step(d: I64Division, b: vec2u, reciprocal: f32) -> I64Division {
  let parts = float_parts(u64_roughly(d.rest) * reciprocal);
  let count = u64_scale(vec2u(parts.digits, 0u), parts.exponent);
  return I64Division(i64_add(d.quotient, count), i64_sub(d.rest, i64_mul(count, b)));
}

fn u64_divide(a: vec2u, b: vec2u) -> I64Division {
  if (a.y | b.y) == 0u { return I64Division(vec2u(a.x / b.x, 0u), vec2u(a.x % b.x, 0u)); }
  let reciprocal = (1.0 - 0x1p-19f) / u64_roughly(b);
  var d = u64_divide_step(I64Division(vec2u(), a), b, reciprocal);
  d = u64_divide_step(d, b, reciprocal);
  d = u64_divide_step(d, b, reciprocal);
  d = u64_divide_step(d, b, reciprocal);
  if u64_less(d.rest, b) { return d; }
  return I64Division(i64_add(d.quotient, vec2u(1u, 0u)), i64_sub(d.rest, b));
}

fn i64_trunc_divide(a: vec2u, b: vec2u) -> I64Division {
  let d = u64_divide(i64_abs(a), i64_abs(b));
  let quotient = i64_negate_if(d.quotient, i64_is_negative(a ^ b));
  return I64Division(quotient, i64_negate_if(d.rest, i64_is_negative(a)));
}

fn i64_floor_divide(a: vec2u, b: vec2u) -> I64Division {
  let d = i64_trunc_divide(a, b);
  if all(d.rest == vec2u()) | !i64_is_negative(d.rest ^ b) { return d; }
  return I64Division(i64_sub(d.quotient, vec2u(1u, 0u)), i64_add(d.rest, b));
}
