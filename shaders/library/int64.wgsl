// int64 as two words, the low one first. Everything wraps.

fn i64_from_i32(x: i32) -> vec2u { return vec2u(bitcast<u32>(x), bitcast<u32>(x >> 31u)); }

fn i64_is_negative(a: vec2u) -> bool { return a.y >= SIGN_BIT; }

fn i64_equal(a: vec2u, b: vec2u) -> bool { return all(a == b); }

fn u64_less(a: vec2u, b: vec2u) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }

fn i64_less(a: vec2u, b: vec2u) -> bool {
  return u64_less(a ^ vec2u(0u, SIGN_BIT), b ^ vec2u(0u, SIGN_BIT));
}

fn i64_max(a: vec2u, b: vec2u) -> vec2u { return select(a, b, i64_less(a, b)); }

fn i64_min(a: vec2u, b: vec2u) -> vec2u { return select(b, a, i64_less(a, b)); }

fn i64_add(a: vec2u, b: vec2u) -> vec2u {
  let low = a.x + b.x;
  return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn i64_sub(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn i64_negate_if(a: vec2u, flip: bool) -> vec2u { return select(a, i64_sub(vec2u(), a), flip); }

fn i64_abs(a: vec2u) -> vec2u { return i64_negate_if(a, i64_is_negative(a)); }

// All 64 bits of the product.
fn u32_product(a: u32, b: u32) -> vec2u {
  let x = vec2u(a & 0xffffu, a >> 16u);
  let y = vec2u(b & 0xffffu, b >> 16u);
  let first = x.y * y.x + ((x.x * y.x) >> 16u);
  let second = x.x * y.y + (first & 0xffffu);
  return vec2u(a * b, x.y * y.y + (first >> 16u) + (second >> 16u));
}

fn i64_mul(a: vec2u, b: vec2u) -> vec2u {
  return u32_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

// The two shifts below take any count. Drivers differ on a word's shift by 32 or more.
fn u64_shift_left(a: vec2u, count: u32) -> vec2u {
  let bits = count & 31u;
  let near = vec2u(a.x << bits, (a.y << bits) | ((a.x >> 1u) >> (31u - bits)));
  return select(near, vec2u(0u, select(near.x, 0u, count > 63u)), count > 31u);
}

fn u64_shift_right(a: vec2u, count: u32) -> vec2u {
  let bits = count & 31u;
  let near = vec2u((a.x >> bits) | ((a.y << 1u) << (31u - bits)), a.y >> bits);
  return select(near, vec2u(select(near.y, 0u, count > 63u), 0u), count > 31u);
}

// a * 2^exponent, truncated.
fn u64_scale(a: vec2u, exponent: i32) -> vec2u {
  return u64_shift_right(u64_shift_left(a, u32(max(exponent, 0))), u32(max(-exponent, 0)));
}

fn u64_leading_zeros(a: vec2u) -> u32 {
  return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// The f32 nearest to a * 2^exponent. A sticky bit stands for the bits that do not fit in a word.
fn f32_from_u64(a: vec2u, exponent: i32) -> f32 {
  let zeros = u64_leading_zeros(a);
  let top = u64_shift_left(a, zeros);
  return float_from_parts(top.y | u32(top.x != 0u), exponent + 32 - i32(zeros));
}

fn f32_from_i64(a: vec2u) -> f32 {
  return negate_if(f32_from_u64(i64_abs(a), 0), i64_is_negative(a));
}

// Out of range gives the lowest integer, as on x86.
fn i64_from_f32(x: f32) -> vec2u {
  let parts = float_parts(x);
  let whole = i64_negate_if(u64_scale(vec2u(parts.digits, 0u), parts.exponent), has_sign(x));
  return select(whole, vec2u(0u, SIGN_BIT), parts.exponent >= 40);
}

// As in PyTorch, a negative shift count acts as one that is too large.
fn i64_shift_count(count: vec2u) -> u32 { return select(count.x, 64u, count.y != 0u); }

fn i64_shift_right(a: vec2u, count: u32) -> vec2u {
  let sign = vec2u(bitcast<u32>(bitcast<i32>(a.y) >> 31u));
  return u64_shift_right(a ^ sign, count) ^ sign;
}

fn i64_sign(a: vec2u) -> vec2u {
  return i64_from_i32(select(i32(any(a != vec2u())), -1, i64_is_negative(a)));
}

// A negative exponent gives 0, unless the base is 1 or -1.
fn i64_pow(base: vec2u, exponent: vec2u) -> vec2u {
  if i64_is_negative(exponent) & !i64_equal(i64_abs(base), vec2u(1u, 0u)) { return vec2u(); }
  var result = vec2u(1u, 0u);
  var square = base;
  for (var rest = i64_abs(exponent); any(rest != vec2u()); rest = u64_shift_right(rest, 1u)) {
    result = select(result, i64_mul(result, square), (rest.x & 1u) == 1u);
    square = i64_mul(square, square);
  }
  return result;
}

fn i64_gcd(a: vec2u, b: vec2u) -> vec2u {
  var pair = vec4u(i64_abs(a), i64_abs(b));
  while any(pair.zw != vec2u()) { pair = vec4u(pair.zw, u64_divide(pair.xy, pair.zw).rest); }
  return pair.xy;
}
