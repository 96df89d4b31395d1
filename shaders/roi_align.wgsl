// A thread averages one bin for four channels. Vectors of two hold (x, y).

// The pixels on both sides of a coordinate, and their weights: zero beyond a pixel from the map.
struct Neighbours { low: u32, high: u32, weights: vec2f }

fn neighbours(at: f32, size: u32) -> Neighbours {
  let inside = clip_coordinate(at, f32(size));
  let low = u32(inside);
  let share = keep_nan(at, inside - f32(low));
  let weights = select(vec2f(1.0 - share, share), vec2f(), at < -1.0 || at > f32(size));
  return Neighbours(low, min(low + 1u, size - 1u), weights);
}

fn along_row(owner: u32, row: u32, x: Neighbours, channel: u32) -> vec4f {
  return load_x(owner, row, x.low, channel) * x.weights.x + load_x(owner, row, x.high, channel) * x.weights.y;
}

fn body(group: u32, thread: u32) {
  let index = group * {{ threads }}u + thread;
  if (index >= {{ total }}) { return; }
  let channel = index % {{ vectors }} * 4u;
  let bin = index / {{ vectors }};
  let column = bin % {{ columns }};
  let row = bin / {{ columns }} % {{ rows }};
  let region = bin / {{ columns }} / {{ rows }};

  let owner = u32(load_owner(region));
  let corners = load_corners(region, 0u);
  let sides = {{ "corners.zw - corners.xy" if least_side is none else "max(corners.zw - corners.xy, vec2f(%s))" % least_side }};
  // Exact quotients, since a bin of 2 pixels takes 2 samples, and one of 2.0000002 takes 3.
  let bin_size = vec2f(divide(sides.x, f32({{ columns }})), divide(sides.y, f32({{ rows }})));
  let start = corners.xy + vec2f(f32(column), f32(row)) * bin_size;
  let count = {{ "vec2f(%d.0)" % samples if samples else "max(ceil(bin_size), vec2f())" }};
{% if samples %}
  let first = vec2f();
  let steps = vec2u({{ samples }}u);
{% else %}
  // Only the samples that may touch the map. Many samples are about a pixel apart.
  let extent = vec2u({{ width }}, {{ height }});
  let pitch = max(bin_size / max(count, vec2f(1.0)), vec2f(0.5));
  let first = max(floor((-1.0 - start) / pitch) - 1.0, vec2f());
  let steps = min(vec2u(max(count - first, vec2f())), extent + 6u);
{% endif %}

  var sum = vec4f();
  for (var i = 0u; i < steps.y; i++) {
    let y = neighbours(start.y + divide((first.y + f32(i) + 0.5) * bin_size.y, count.y), {{ height }});
    for (var j = 0u; j < steps.x; j++) {
      let x = neighbours(start.x + divide((first.x + f32(j) + 0.5) * bin_size.x, count.x), {{ width }});
      sum += along_row(owner, y.low, x, channel) * y.weights.x + along_row(owner, y.high, x, channel) * y.weights.y;
    }
  }
  store_y(region, row, column, channel, sum / max(count.x * count.y, 1.0));
}
