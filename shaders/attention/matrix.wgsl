{# Attention for a block of queries, with both products on subgroup matrices. Each subgroup keeps
   some queries and their sums. The scores pass through workgroup memory, where `parts` threads take
   each query's softmax, and leave the weights in their place.

   A matrix's rows cannot be scaled in registers. So the weights are taken against a `peak` that
   may lag the true maximum, and the sums are rescaled, through workgroup memory, only when a score
   passes it by more than float16 weights can hold.
   Sizes below count vectors of 16 bytes. A spare one in each row avoids bank conflicts. #}
{% from "parts/attention.wgsl" import block_position, cap, first_key, store_result with context %}
{% from "parts/matrix.wgsl" import declare_matrices, load_matrix, store_matrix, multiply_add_matrices with context %}
{% from "parts/tiles.wgsl" import each_vector, registers, repeat %}
{% set per, parts = unit.per_vector, threads // queries %}
{% set k_width, v_width, own = depth // per, value_depth // per, keys // 4 // parts %}
{% set k_pitch, v_pitch, pitch = k_width + 1, v_width + 1, keys // 4 + 1 %}
{% set v_start = keys * k_pitch %}
{% set s_start = v_start + keys * v_pitch %}
{% set rows, inner, columns = range(grid.rows), range(depth // unit.K), range(value_depth // unit.N) %}
{% set working = "if (subgroup < %du)" % grid.subgroups if has_idle else "" %}
{{ declare_matrices() }}
var<workgroup> tile: array<vec4u, {{ vectors }}>;
var<workgroup> shares: array<array<vec2f, {{ queries }}>, {{ parts }}>;
var<workgroup> last_growth: atomic<u32>;  // one more than the last step that needed a new peak

{# Rows and vectors past the end repeat the last ones. Where they would count, the stash puts zeros. #}
{% macro fetch(name, count, width, length, first, stop) %}
  {% call(i) each_vector(count, width, threads) %}
      {{ name }}{{ i }} = fetch_{{ name }}(batch, head, min({{ first }} + tile_row, {{ stop }} - 1u), min(tile_column, {{ (length - 1) // per }}u) * {{ per }}u);
  {% endcall %}
{% endmacro %}
{% macro stash(name, count, width, start, counts) %}
  {% call(i) each_vector(count, width, threads) %}
      tile[{{ start }}u + tile_row * {{ width + 1 }}u + tile_column] = select(vec4u(), finish_{{ name }}({{ name }}{{ i }}), {{ counts }});
  {% endcall %}
{% endmacro %}
{% set in_head = "tile_column < %du" % -(-size // per) if depth - size >= per else "true" %}
{# Where a subgroup's matrix of scores or sums lies. #}
{% macro place(r, c) %}own_rows * {{ pitch }}u + {{ s_start + r * unit.M * pitch + c * unit.N // 4 }}u{% endmacro %}
{# Puts the sums in the place of the scores, as many columns at a time, for the caller's code. #}
{% macro sums_in_memory() %}
  {% for some in columns | batch(keys // unit.N) %}
    {{ working }} {
    {% for r in rows %}{% for c in some %}
      {{ store_matrix("sum%d_%d" % (r, c), place(r, c - some[0]), pitch) }}
    {% endfor %}{% endfor %}
    }
    workgroupBarrier();
{{ caller(some, some | length * unit.N // 4) }}
    workgroupBarrier();
  {% endfor %}
{% endmacro %}

fn body(group: u32, thread: u32) {
{{ block_position(queries, keys) }}
  let own_rows = subgroup % {{ grid.down }}u * {{ grid.rows * unit.M }}u;
  let row = thread % {{ queries }}u;
  let part = thread / {{ queries }}u;
  let line = {{ s_start }}u + row * {{ pitch }}u;
{{ registers("q", "Fetched_q", queries, k_width, threads) }}
{{ registers("k", "Fetched_k", keys, k_width, threads) }}
{{ registers("v", "Fetched_v", keys, v_width, threads) }}
{{ fetch("q", queries, k_width, size, "top", S) }}
  if (start < end) {
{{ fetch("k", keys, k_width, size, "start", "end") }}
{{ fetch("v", keys, v_width, value_size, "start", "end") }}
  }
{{ stash("q", queries, k_width, v_start, in_head) }}
{{ stash("k", keys, k_width, 0, in_head) }}
  if (thread == 0u) { atomicStore(&last_growth, 1u); }
  workgroupBarrier();
  let steps = (max(end, start) - start + {{ keys - 1 }}u) / {{ keys }}u;
  if (steps > 1u) {
{{ fetch("k", keys, k_width, size, "start + %du" % keys, "end") }}
  }
{% for r in rows %}
  {% for i in inner %}
  let query{{ r }}_{{ i }} = {{ load_matrix("Left", "own_rows * %du + %du" % (k_pitch, v_start + r * unit.M * k_pitch + i * unit.K // per), k_pitch) }};
  {% endfor %}
  {% for c in columns %}var sum{{ r }}_{{ c }} = Sums(); {% endfor +%}
{% endfor %}
  workgroupBarrier();
  var peak = {{ lowest }};
  var total = vec4f();

  for (var step = 0u; step < steps; step++) {
    let first = start + step * {{ keys }}u;
    let key = first + part * {{ 4 * own }}u;
{% for j in range(own if masked else 0) %}
    let mask{{ j }} = fetch_mask(batch, head, min(top + row, {{ S }} - 1u), min(key + {{ 4 * j }}u, (end - 1u) / 4u * 4u));
{% endfor %}
    {{ working }} {
{% call repeat("c", keys // unit.N, unit.is_emulated) %}
      {% for r in rows %}var scores{{ r }} = Sums(); {% endfor +%}
  {% for i in inner %}
      let keys{{ i }} = {{ load_matrix("Right", "c * %du + %du" % (unit.N * k_pitch, i * unit.K // per), k_pitch, true) }};
    {% for r in rows %}
      {{ multiply_add_matrices("scores%d" % r, "query%d_%d" % (r, i), "keys%d" % i) }}
    {% endfor %}
  {% endfor %}
  {% for r in rows %}
      {{ store_matrix("scores%d" % r, place(r, 0) ~ " + c * %du" % (unit.N // 4), pitch) }}
  {% endfor %}
{% endcall %}
    }
    workgroupBarrier();
{{ stash("v", keys, v_width, v_start, "first + tile_row < end") }}
    if (step + 1u < steps) {
{{ stash("k", keys, k_width, 0, in_head) }}
{{ fetch("v", keys, v_width, value_size, "first + %du" % keys, "end") }}
{{ fetch("k", keys, k_width, size, "first + %du" % (2 * keys), "end") }}
    }

{% for j in range(own) %}
    {{ "let bias%d = score_biases(finish_mask(mask%d));" % (j, j) if masked }}
    var score{{ j }} = bitcast<vec4f>(tile[line + part * {{ own }}u + {{ j }}u]) * {{ scale }};
  {% if capped %}
{{ cap("score%d" % j) }}
  {% endif %}
  {% if window %}
    score{{ j }} = select(score{{ j }}, vec4f({{ lowest }}), key + {{ 4 * j }}u + vec4u(0u, 1u, 2u, 3u) < vec4u({{ first_key("top + row + %s" % offset) }}));
  {% endif %}
  {% if fills_below %}
    score{{ j }} = select(score{{ j }}, vec4f(), bias{{ j }} < vec4f({{ fills_below }}));
  {% endif %}
    {{ "score%d += bias%d;" % (j, j) if masked }}
{% endfor %}
    let limit = {{ "min(end, top + row + 1u + %s)" % offset if causal else "end" }};
    if (key + {{ 4 * own }}u > limit) {
{% for j in range(own) %}
      score{{ j }} = select(vec4f({{ lowest }}), score{{ j }}, key + {{ 4 * j }}u + vec4u(0u, 1u, 2u, 3u) < vec4u(limit));
{% endfor %}
    }
    var highs = score0;
    {% for j in range(1, own) %}highs = max(highs, score{{ j }}); {% endfor +%}
    let highest = max(max(highs.x, highs.y), max(highs.z, highs.w));
    {{ "shares[part][row].x = highest;" if parts > 1 }}
    // Weights stay below e^8, about 3,000.
    if (highest > peak + 8.0) { atomicStore(&last_growth, step + 1u); }
    if (workgroupUniformLoad(&last_growth) == step + 1u) {
      var higher = max(peak, highest);
      {% for p in range(parts) if parts > 1 %}higher = max(higher, shares[{{ p }}][row].x); {% endfor +%}
      let decay = exp(peak - softmax_shift(higher));
      peak = higher;
      total *= decay;
      if (step > 0u) {
{% call(some, width) sums_in_memory() %}
        for (var j = part; j < {{ width }}u; j += {{ parts }}u) { tile[line + j] = bitcast<vec4u>(bitcast<vec4f>(tile[line + j]) * decay); }
        workgroupBarrier();
  {% for r in rows %}{% for c in some %}
        sum{{ r }}_{{ c }} = {{ load_matrix("Sums", place(r, c - some[0]), pitch) }};
  {% endfor %}{% endfor %}
{% endcall %}
      }
    }
    let shift = softmax_shift(peak);
{% for j in range(own) %}
    let weights{{ j }} = exp(score{{ j }} - shift);
    total += weights{{ j }};
  {% if per == 4 %}
    tile[line + part * {{ own }}u + {{ j }}u] = bitcast<vec4u>(weights{{ j }});
  {% elif j is odd %}
    tile[line + part * {{ own // 2 }}u + {{ j // 2 }}u] = pack_halves(weights{{ j - 1 }}, weights{{ j }});
  {% endif %}
{% endfor %}
    workgroupBarrier();

    {{ working }} {
{% call repeat("i", keys // unit.K, unit.is_emulated) %}
  {% for r in rows %}
      let p{{ r }} = {{ load_matrix("Left", place(r, 0) ~ " + i * %du" % (unit.K // per), pitch) }};
  {% endfor %}
  {% for c in columns %}
      let values{{ c }} = {{ load_matrix("Right", "i * %du + %du" % (unit.K * v_pitch, v_start + c * unit.N // per), v_pitch) }};
    {% for r in rows %}
      {{ multiply_add_matrices("sum%d_%d" % (r, c), "p%d" % r, "values%d" % c) }}
    {% endfor %}
  {% endfor %}
{% endcall %}
    }
  }

  shares[part][row] = vec2f(peak, (total.x + total.y) + (total.z + total.w));
{% call(some, width) sums_in_memory() %}
  {% call(i) each_vector(queries, width, threads) %}
      let column = {{ some[0] * unit.N }}u + tile_column * 4u;
      if (top + tile_row < {{ S }} && column < {{ value_size }}u) {
        let whole = {% for p in range(parts) %}{{ " + " if p }}shares[{{ p }}][tile_row].y{% endfor %};
        let sum = bitcast<vec4f>(tile[{{ s_start }}u + tile_row * {{ pitch }}u + tile_column]);
{{ store_result("head", "top + tile_row", "column", "sum", "shares[0][tile_row].x", "whole", partial) }}
      }
  {% endcall %}
{% endcall %}
}
