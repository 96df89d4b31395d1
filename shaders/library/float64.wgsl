// The bits of a float64 as two words, the low one first: conversions and comparisons.

fn f64_magnitude(a: vec2u) -> vec2u { return vec2u(a.x, a.y & ~SIGN_BIT); }

fn f64_is_zero(a: vec2u) -> bool { return all(f64_magnitude(a) == vec2u()); }

fn f64_is_nan(a: vec2u) -> bool { return u64_less(vec2u(0u, 0x7ff00000u), f64_magnitude(a)); }

fn f64_is_infinite(a: vec2u) -> bool { return all(f64_magnitude(a) == vec2u(0u, 0x7ff00000u)); }

// An int64 that orders as the number does. Both zeros give 0.
fn f64_rank(a: vec2u) -> vec2u { return i64_negate_if(f64_magnitude(a), i64_is_negative(a)); }

fn f64_equal(a: vec2u, b: vec2u) -> bool {
  return i64_equal(f64_rank(a), f64_rank(b)) & !f64_is_nan(a);
}

// The magnitude is digits * 2^exponent. Zero and subnormals come out wrong, but below 2^-1022.
fn f64_digits(a: vec2u) -> vec2u { return vec2u(a.x, (a.y & 0xfffffu) | 0x100000u); }

fn f64_exponent(a: vec2u) -> i32 { return i32((a.y >> 20u) & 0x7ffu) - 1075; }

fn f32_from_f64(a: vec2u) -> f32 {
  let size = f32_from_u64(f64_digits(a), f64_exponent(a));
  return select(negate_if(size, i64_is_negative(a)), not_a_number(), f64_is_nan(a));
}

fn i64_from_f64(a: vec2u) -> vec2u {
  let whole = i64_negate_if(u64_scale(f64_digits(a), f64_exponent(a)), i64_is_negative(a));
  return select(whole, vec2u(0u, SIGN_BIT), f64_exponent(a) >= 11);
}

// The float64 nearest to a * 2^exponent, which must be 0 or normal.
fn f64_from_u64(a: vec2u, exponent: i32) -> vec2u {
  let zeros = u64_leading_zeros(a);
  let top = u64_shift_left(a, zeros);
  let digits = u64_shift_right(top, 11u);
  let rounds_up = (top.x & 0x7ffu) + (digits.x & 1u) > 0x400u;
  let field = u32(exponent + 1085 - i32(zeros));
  return select(i64_add(digits, vec2u(u32(rounds_up), field << 20u)), vec2u(), zeros == 64u);
}

fn f64_from_i64(a: vec2u) -> vec2u {
  return f64_from_u64(i64_abs(a), 0) | vec2u(0u, a.y & SIGN_BIT);
}

fn f64_from_f32(x: f32) -> vec2u {
  let parts = float_parts(x);
  let special = vec2u(0u, select(0x7ff00000u, 0x7ff80000u, is_nan(x)));
  let size = select(special, f64_from_u64(vec2u(parts.digits, 0u), parts.exponent), is_finite(x));
  return size | vec2u(0u, bitcast<u32>(x) & SIGN_BIT);
}
