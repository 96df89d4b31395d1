{# Attention for one query of G heads that share their keys, over one `chunk` of those.
   Four threads score a key. Then each thread sums one vector of the values of every `slots`-th
   key, by an online softmax of its own, and the slots are merged at the end.
   When `batched`, each query has a cache and a position of its own. With `rolled`, the
   slots are merged in a loop. It makes the token's own rows of the operands in `made`.
   Sizes below count vectors. #}
{% from "parts/attention.wgsl" import cap, first_key, merge_partials, store_result with context %}
{% from "parts/fold.wgsl" import declare_fold %}
{% from "parts/heads.wgsl" import declare_heads, make_heads, waiting with context %}
{% set slots, heads_here = 256 // lanes, range(G) %}
{% set passes, depth = keys // 64, -(-D // 4) %}
{% set cache, position = ("cache", "position") if batched else ("batch", "query + %s" % offset if causal else "") %}
{% set shuffles = along_key.shared == 1 %}
var<workgroup> queries: array<array<array<vec4f, 4>, {{ depth }}>, {{ G }}>;
{% if shuffles %}
{{ declare_fold("quarters", along_key, "f32", "plus") }}
{% else %}
var<workgroup> quarters: array<array<f32, 4>, {{ G * keys }}>;
{% endif %}
var<workgroup> scores: array<array<array<f32, {{ slots }}>, {{ keys // slots }}>, {{ G }}>;
var<workgroup> sums: array<array<array<vec4f, {{ lanes }}>, {{ slots }}>, {{ G }}>;
var<workgroup> weights: array<array<vec2f, {{ slots }}>, {{ G }}>;
{{ declare_heads() }}

{# Masks the score of head `h` for the `i`-th key of this step, and leaves it in `scores`. #}
{% macro keep_score(h, i, score) %}
      var score = {{ score }};
  {% if capped %}
{{ cap("score", false) }}
  {% endif %}
  {% if masked %}
      let bias = score_bias(load_mask(batch, first_head + {{ h }}, query, min(first + {{ i }}, end - 1u)));
      score = {{ "select(score, 0.0, bias < %s)" % fills_below if fills_below else "score" }} + bias;
  {% endif %}
      scores[{{ h }}][{{ i }} / {{ slots }}u][{{ i }} % {{ slots }}u] = select({{ lowest }}, score, first + {{ i }} < end);
{% endmacro %}

fn body(group: u32, thread: u32) {
  let first_head = group % ({{ heads }} / {{ G }}u) * {{ G }}u;
  let rest = group / ({{ heads }} / {{ G }}u);
  let query = rest % {{ S }};
  let batch = rest / {{ S }} % {{ batches }};
  let split = rest / {{ S }} / {{ batches }};
  let slot = thread / {{ lanes }}u;
  let column = 4u * min(thread % {{ lanes }}u, {{ DV - 1 }}u);
{% for h in heads_here %}
  var peak{{ h }} = {{ lowest }};
  var total{{ h }} = 0.0;
  var sum{{ h }} = vec4f();
{% endfor %}

{% if batched %}
  let cache = u32(load_places(batch, 0u));
  let position = u32(load_places(batch, 1u));
{% endif %}
  let start = {{ first_key(position) ~ " + " if window }}split * {{ chunk }};
  let end = min(start + {{ chunk }}, {{ "position + 1u" if batched else "min(%s, query + 1u + %s)" % (L, offset) if causal else L }});
{% if made %}
  let has_token = start < end && end == {{ L }};
{{ make_heads() }}
{% endif %}
  for (var first = start; first < end; first += {{ keys }}u) {
  {% for p in range(passes) %}
    {% for d in range(depth) %}
    {{ "var" if "k" in made else "let" }} key{{ p }}_{{ d }} = load_k({{ cache }}, first_head, min(first + {{ 64 * p }}u + thread / 4u, end - 1u), 4u * min({{ 4 * d }}u + thread % 4u, {{ D - 1 }}u));
    {% endfor %}
  {% endfor %}
  {% for j in range(keys // slots) %}
    {{ "var" if "v" in made else "let" }} value{{ j }} = load_v({{ cache }}, first_head, min(first + {{ j * slots }}u + slot, end - 1u), column);
  {% endfor %}
    if (first == start) {
  {% if "q" not in made %}
      for (var i = thread; i < {{ G * 4 * depth }}u; i += 256u) {
        let d = i % {{ 4 * depth }}u;
        queries[i / {{ 4 * depth }}u][d / 4u][d % 4u] = select(vec4f(), load_q(batch, first_head + i / {{ 4 * depth }}u, query, 4u * min(d, {{ D - 1 }}u)) * {{ scale }}, d < {{ D }}u);
      }
  {% endif %}
      workgroupBarrier();
    }
  {% if "k" in made or "v" in made %}
    // The cache may not hold the last key yet, and those past the end were loaded from there too.
    if (has_token && first + {{ keys }}u >= end) {
    {% for p in range(passes) if "k" in made %}
      if (first + {{ 64 * p }}u + thread / 4u + 1u >= end) {
      {% for d in range(depth) %}
        key{{ p }}_{{ d }} = {{ waiting.k }}[min({{ 4 * d }}u + thread % 4u, {{ D - 1 }}u)];
      {% endfor %}
      }
    {% endfor %}
    {% for j in range(keys // slots) if "v" in made %}
      value{{ j }} = select(value{{ j }}, {{ waiting.v }}[column / 4u], first + {{ j * slots }}u + slot + 1u >= end);
    {% endfor %}
    }
  {% endif %}
    for (var h = {{ zero if G > 1 else "0u" }}; h < {{ G }}u; h++) {
  {% for d in range(depth) %}
      let query{{ d }} = queries[h][{{ d }}][thread % 4u];
  {% endfor %}
  {% for p in range(passes) %}
      let products{{ p }} = {% for d in range(depth) %}{{ " + " if d }}query{{ d }} * key{{ p }}_{{ d }}{% endfor %};
      let quarter{{ p }} = (products{{ p }}.x + products{{ p }}.y) + (products{{ p }}.z + products{{ p }}.w);
    {% if shuffles %}
      let whole{{ p }} = quarters_shuffled(quarter{{ p }});
      if (thread % 4u == 0u) {
{{ keep_score("h", "(%du + thread / 4u)" % (64 * p), "whole%d" % p) }}
      }
    {% else %}
      quarters[h * {{ keys }}u + {{ 64 * p }}u + thread / 4u][thread % 4u] = quarter{{ p }};
    {% endif %}
  {% endfor %}
    }
    workgroupBarrier();
  {% for first_score in range(0, G * keys, 256) if not shuffles %}
    {{ "if (thread < %du)" % (G * keys - first_score) if first_score + 256 > G * keys }} {
      let i = thread + {{ first_score }}u;
{{ keep_score("i / %du" % keys, "i %% %du" % keys, "(quarters[i][0] + quarters[i][1]) + (quarters[i][2] + quarters[i][3])") }}
    }
    {{ "workgroupBarrier();" if loop.last }}
  {% endfor %}
    // The heads take turns in the first variables, which keeps the code short.
    for (var h = {{ zero if G > 1 else "0u" }}; h < {{ G }}u; h++) {
      var peak = peak0;
  {% for j in range(keys // slots) %}
      let score{{ j }} = scores[h][{{ j }}][slot];
      peak = max(peak, score{{ j }});
  {% endfor %}
      let shift = softmax_shift(peak);
      let decay = exp(peak0 - shift);
      var total = total0 * decay;
      var sum = sum0 * decay;
  {% for j in range(keys // slots) %}
      let weight{{ j }} = exp(score{{ j }} - shift);
      total += weight{{ j }};
      sum = fma(vec4f(weight{{ j }}), value{{ j }}, sum);
  {% endfor %}
  {% for h in heads_here %}
    {% set next = "" if loop.last else h + 1 %}
      peak{{ h }} = peak{{ next }}; total{{ h }} = total{{ next }}; sum{{ h }} = sum{{ next }};
  {% endfor %}
    }
    {{ "if (first + %du < end) { workgroupBarrier(); }" % keys if shuffles }}
  }

{% for h in heads_here %}
  sums[{{ h }}][slot][thread % {{ lanes }}u] = sum{{ h }};
  if (thread % {{ lanes }}u == 0u) { weights[{{ h }}][slot] = vec2f(peak{{ h }}, total{{ h }}); }
{% endfor %}
  workgroupBarrier();
  if (slot < {{ G }}u && thread % {{ lanes }}u < {{ DV }}u) {
    var peak = 0.0;
    var total = 0.0;
    var sum = vec4f();
{% if rolled %}
    peak = weights[slot][0].x;
    {% for j in range(1, slots) %}peak = max(peak, weights[slot][{{ j }}].x); {% endfor +%}
    for (var j = 0u; j < {{ slots }}u; j++) {
      let factor = exp(weights[slot][j].x - softmax_shift(peak));
      total = fma(factor, weights[slot][j].y, total);
      sum = fma(vec4f(factor), sums[slot][j][thread % {{ lanes }}u], sum);
    }
{% else %}
{{ merge_partials(numbered("weights[slot][%d]", slots), numbered("sums[slot][%%d][thread %%%% %du]" % lanes, slots)) }}
{% endif %}
{{ store_result("first_head + slot", "query", "column", "sum", "peak", "total", partial) }}
  }
}
