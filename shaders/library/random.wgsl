// Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011).

fn threefry_round(state: vec2u, turn: u32) -> vec2u {
  let sum = state.x + state.y;
  return vec2u(sum, ((state.y << turn) | (state.y >> (32u - turn))) ^ sum);
}

fn threefry_rounds(state: vec2u, turns: vec4u) -> vec2u {
  let half = threefry_round(threefry_round(state, turns.x), turns.y);
  return threefry_round(threefry_round(half, turns.z), turns.w);
}

// 64 random bits for one element of one op in one call.
fn random_bits(index: i32, seed: i32, stream: i32) -> vec2u {
  let key = bitcast<vec3u>(vec3i(seed, stream, seed ^ stream ^ 0x1bd11bda));
  let even = vec4u(13u, 15u, 26u, 6u);
  let odd = vec4u(17u, 29u, 16u, 24u);
  var state = vec2u(bitcast<u32>(index), 0u) + key.xy;
  state = threefry_rounds(state, even) + key.yz + vec2u(0u, 1u);
  state = threefry_rounds(state, odd) + key.zx + vec2u(0u, 2u);
  state = threefry_rounds(state, even) + key.xy + vec2u(0u, 3u);
  state = threefry_rounds(state, odd) + key.yz + vec2u(0u, 4u);
  return threefry_rounds(state, even) + key.zx + vec2u(0u, 5u);
}

// In [0, 1), with so few digits that the result's dtype cannot round it up to 1.
fn random_uniform(bits: u32, digits: u32) -> f32 {
  return f32((bits >> (32u - digits)) << (24u - digits)) * 0x1p-24f;
}

// Exponentially distributed, and never 0 or infinite.
fn random_exponential(bits: u32) -> f32 {
  return -safe_log(min((f32(bits) + 0.5) * 0x1p-32f, 1.0 - 0x1p-24f));
}

// Box and Muller's transform. The angle is within pi, where the built-in `cos` is good enough.
fn random_normal(bits: vec2u) -> f32 {
  return sqrt(2.0 * random_exponential(bits.x)) * cos(PI * random_uniform(bits.y, 24u));
}
