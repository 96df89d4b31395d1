{# The k largest of a short row, as a router picks experts: their values' bits, then their places.
   A workgroup takes a row, and each value is ranked by counting those that come before it. The
   threads form `parts`, each of which counts in its own share of the row.
   With `softmax`, the values become shares of "all" of the row, or of the "chosen". #}
{% set width, quads = threads // parts, parts * steps * run %}
var<workgroup> scores: array<vec4f, {{ quads }}>;
var<workgroup> keys: array<array<vec4i, {{ run }}>, {{ parts * steps }}>;
var<workgroup> ranks: array<array<u32, {{ length }}>, {{ parts }}>;
var<workgroup> chosen: array<u32, {{ k }}>;
var<workgroup> best: array<f32, {{ k }}>;

fn key_of(score: f32, place: u32) -> i32 {
  return select(-0x7fffffff, select(f32_rank(score), 0x7fffffff, either_nan(score, score)), place < {{ length }}u);
}
// 1 for each key above `bar`. Comparisons would wait for each other's flags.
fn above(four: vec4i, bar: i32) -> vec4u { return min(bitcast<vec4u>(max(four, vec4i(bar)) - bar), vec4u(1u)); }

fn body(group: u32, thread: u32) {
  if (thread < {{ quads }}u) {
    let four = load_x(group, 4u * min(thread, {{ (length - 1) // 4 }}u));
    scores[thread] = four;
    keys[thread / {{ run }}u][thread % {{ run }}u] = vec4i({% for e in range(4) %}key_of(four[{{ e }}], 4u * thread + {{ e }}u), {% endfor %});
  }
  workgroupBarrier();
  let part = thread / {{ width }}u;
  {% set each = ("for (var i = thread; i < %du; i += %du) {" % (length, width)) if length > width else "if (thread %% %du < %du) { let i = thread %% %du;" % (width, length, width) %}
  {{ each }}
    let four = keys[i / {{ 4 * run }}u][i / 4u % {{ run }}u];
    let own = four[i % 4u];
    // Of equal keys the earlier comes first. The first part counts those among the own four.
    var counts = vec4u((four == vec4i(own)) & (vec4u(0u, 1u, 2u, 3u) < vec4u(select(0u, i % 4u, part == 0u))));
    {{ "for (var step = 0u; step < %du; step++) {" % steps if steps > 1 else "{ let step = 0u;" }}
      let line = part * {{ steps }}u + step;
{% for j in range(run) %}
      counts += above(keys[line][{{ j }}], own + ((i32(line * {{ run }}u + {{ j }}u) - i32(i / 4u)) >> 31u));
{% endfor %}
    }
    ranks[part][i] = dot(counts, vec4u(1u));
  }
  workgroupBarrier();
  {{ each }}
    let rank = 0u{% for part in range(parts) %} + ranks[{{ part }}][i]{% endfor %};
    if (rank < {{ k }}u && part == 0u) { chosen[rank] = i; best[rank] = scores[i / 4u][i % 4u]; }
  }
  workgroupBarrier();
  if (thread < {{ k }}u) {
    var value = best[thread];
{% if softmax %}
    var total = 0.0;
    for (var j = 0u; j < {{ length if softmax == "all" else k }}u; j++) {
      total += exp({{ "scores[j / 4u][j % 4u]" if softmax == "all" else "best[j]" }} - best[0]);
    }
    value = exp(value - best[0]) / total;
{% endif %}
    store_y(group, thread, bitcast<i32>(value));
    store_y(group, {{ k }}u + thread, i32(chosen[thread]));
  }
}
