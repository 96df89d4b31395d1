{# Attention for one query of G heads that share their keys, over one `chunk` of those.
   Four threads score a key. Then each thread sums one vector of the values of every `slots`-th
   key, by an online softmax of its own, and the slots are merged at the end.
   With `merging`, the slots sum what workgroups left for their chunks instead.
   Sizes below count vectors. #}
{% set slots, heads_here = 256 // lanes, range(G) %}
{% set passes, depth = keys // 64, -(-D // 4) %}
{% if not merging %}
var<workgroup> queries: array<array<array<vec4f, 4>, {{ depth }}>, {{ G }}>;
var<workgroup> quarters: array<array<f32, 4>, {{ G * keys }}>;
var<workgroup> scores: array<array<array<f32, {{ slots }}>, {{ keys // slots }}>, {{ G }}>;
{% endif %}
var<workgroup> sums: array<array<array<vec4f, {{ lanes }}>, {{ slots }}>, {{ G }}>;
var<workgroup> weights: array<array<vec2f, {{ slots }}>, {{ G }}>;

fn body(group: u32, thread: u32) {
  let first_head = group % ({{ heads }} / {{ G }}u) * {{ G }}u;
  let rest = group / ({{ heads }} / {{ G }}u);
  let query = rest % {{ S }};
  let batch = rest / {{ S }} % {{ batches }};
  let split = rest / {{ S }} / {{ batches }};
  let first_row = (batch * {{ S }} + query) * {{ heads }} + first_head;
  let slot = thread / {{ lanes }}u;
  let column = 4u * min(thread % {{ lanes }}u, {{ DV - 1 }}u);
{% for h in heads_here %}
  var peak{{ h }} = {{ lowest }};
  var total{{ h }} = 0.0;
  var sum{{ h }} = vec4f();
{% endfor %}

{% if merging %}
  for (var first = slot; first < {{ splits }}; first += {{ 2 * slots }}u) {
  {% for u in range(2) %}
    let weight{{ u }} = load_chunk_weights(min(first + {{ u * slots }}u, {{ splits }} - 1u), first_row, 0u);
    let chunk{{ u }} = load_chunk_sums(min(first + {{ u * slots }}u, {{ splits }} - 1u), first_row, column);
  {% endfor %}
    let peak = max(peak0, max(weight0.x, weight1.x));
    var factors = exp(vec3f(peak0, weight0.x, weight1.x) - softmax_shift(peak));
    factors.z = select(0.0, factors.z, first + {{ slots }}u < {{ splits }});
    peak0 = peak;
    total0 = dot(factors, vec3f(total0, weight0.y, weight1.y));
    sum0 = mat3x4f(sum0, chunk0, chunk1) * factors;
  }
{% else %}
  let start = split * {{ chunk }};
  let end = min(start + {{ chunk }}, {{ "min(%s, query + 1u + %s)" % (L, offset) if causal else L }});
  for (var first = start; first < end; first += {{ keys }}u) {
  {% for p in range(passes) %}
    {% for d in range(depth) %}
    let key{{ p }}_{{ d }} = load_k(batch, first_head, min(first + {{ 64 * p }}u + thread / 4u, end - 1u), 4u * min({{ 4 * d }}u + thread % 4u, {{ D - 1 }}u));
    {% endfor %}
  {% endfor %}
  {% for j in range(keys // slots) %}
    let value{{ j }} = load_v(batch, first_head, min(first + {{ j * slots }}u + slot, end - 1u), column);
  {% endfor %}
    if (first == start) {
      for (var i = thread; i < {{ G * 4 * depth }}u; i += 256u) {
        let d = i % {{ 4 * depth }}u;
        queries[i / {{ 4 * depth }}u][d / 4u][d % 4u] = select(vec4f(), load_q(batch, first_head + i / {{ 4 * depth }}u, query, 4u * min(d, {{ D - 1 }}u)) * {{ scale }}, d < {{ D }}u);
      }
      workgroupBarrier();
    }
    for (var h = {{ zero if G > 1 else "0u" }}; h < {{ G }}u; h++) {
  {% for d in range(depth) %}
      let query{{ d }} = queries[h][{{ d }}][thread % 4u];
  {% endfor %}
  {% for p in range(passes) %}
      let products{{ p }} = {% for d in range(depth) %}{{ " + " if d }}query{{ d }} * key{{ p }}_{{ d }}{% endfor %};
      quarters[h * {{ keys }}u + {{ 64 * p }}u + thread / 4u][thread % 4u] = (products{{ p }}.x + products{{ p }}.y) + (products{{ p }}.z + products{{ p }}.w);
  {% endfor %}
    }
    workgroupBarrier();
  {% for first_score in range(0, G * keys, 256) %}
    {{ "if (thread < %du)" % (G * keys - first_score) if first_score + 256 > G * keys }} {
      let i = thread + {{ first_score }}u;
      let key = first + i % {{ keys }}u;
      var score = (quarters[i][0] + quarters[i][1]) + (quarters[i][2] + quarters[i][3]);
    {% if masked %}
      let bias = load_mask(batch, first_head + i / {{ keys }}u, query, min(key, end - 1u));
      score = {{ "select(score, 0.0, bias < %s)" % fills_below if fills_below else "score" }} + bias;
    {% endif %}
      scores[i / {{ keys }}u][i % {{ keys }}u / {{ slots }}u][i % {{ slots }}u] = select({{ lowest }}, score, key < end);
    }
  {% endfor %}
    workgroupBarrier();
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
  }
{% endif %}

{% for h in heads_here %}
  sums[{{ h }}][slot][thread % {{ lanes }}u] = sum{{ h }};
  if (thread % {{ lanes }}u == 0u) { weights[{{ h }}][slot] = vec2f(peak{{ h }}, total{{ h }}); }
{% endfor %}
  workgroupBarrier();
  if (slot < {{ G }}u && thread % {{ lanes }}u < {{ DV }}u) {
    var peak = {{ lowest }};
{% for s in range(slots) %}
    let weight{{ s }} = weights[slot][{{ s }}];
    peak = max(peak, weight{{ s }}.x);
{% endfor %}
    var total = 0.0;
    var sum = vec4f();
{% for s in range(slots) %}
    let factor{{ s }} = exp(weight{{ s }}.x - softmax_shift(peak));
    total = fma(factor{{ s }}, weight{{ s }}.y, total);
    sum = fma(vec4f(factor{{ s }}), sums[slot][{{ s }}][thread % {{ lanes }}u], sum);
{% endfor %}
{% if partial %}
    store_chunk_sums(split, first_row + slot, column, sum);
    if (column == 0u) { store_chunk_weights(split, first_row + slot, 0u, vec4f(peak, total, 0.0, 0.0)); }
{% else %}
    store_y(batch, first_head + slot, query, column, sum * select(1.0 / total, {{ empty }}, bitcast<u32>(total) == 0u));
{% endif %}
  }
}
