{# softmax(q k^T * scale + mask) v for a block of queries, by an online softmax over blocks of
   keys: no score reaches memory. A thread has TM queries; of each key block it scores 4 keys,
   and of the result it sums every TX-th vector. Sizes below count vectors. #}
{% set threads, queries, keys = TX * TY, TM * TY, 4 * TX %}
{% set pitch = D + 1 %}
{% set columns = -(-DV // TX) %}
{% set rows = range(TM) %}
var<workgroup> q_tile: array<vec4f, {{ queries * pitch }}>;
var<workgroup> kv_tile: array<vec4f, {{ keys * [pitch, DV] | max }}>;
var<workgroup> p_tile: array<vec4f, {{ queries * (TX + 1) }}>;
var<workgroup> shares: array<vec4f, {{ threads }}>;

{# Loads this thread's part of a block of `count` rows, with zeros past `end`. #}
{% macro fetch(name, first, end, count, width) %}
  {% for i in range(0, count * width, threads) %}
    {{ name }}{{ loop.index0 }} = vec4f();
    if ({{ "thread + %du < %du && " % (i, count * width) if i + threads > count * width }}{{ first }} + (thread + {{ i }}u) / {{ width }}u < {{ end }}) {
      {{ name }}{{ loop.index0 }} = load_{{ name }}(batch, head, {{ first }} + (thread + {{ i }}u) / {{ width }}u, (thread + {{ i }}u) % {{ width }}u * 4u);
    }
  {% endfor %}
{% endmacro %}
{% macro stash(name, count, width) %}
  {% for i in range(0, count * width, threads) %}
    {{ "if (thread + %du < %du) " % (i, count * width) if i + threads > count * width }}{
      let row = (thread + {{ i }}u) / {{ width }}u;
      let column = (thread + {{ i }}u) % {{ width }}u;
      {{ caller(name ~ loop.index0) }}
    }
  {% endfor %}
{% endmacro %}

fn body(group: u32, thread: u32) {
{% if causal %}
  // The last queries see the most keys, so they start first.
  let top = ({{ blocks }} - 1u - group / {{ layers }}) * {{ queries }}u;
  let layer = group % {{ layers }};
{% else %}
  let top = group % {{ blocks }} * {{ queries }}u;
  let layer = group / {{ blocks }};
{% endif %}
  let head = layer % {{ heads }};
  let batch = layer / {{ heads }};
  let tx = thread % {{ TX }}u;
  let ty = thread / {{ TX }}u;
  let end = {{ "min(%s, top + %du + %s)" % (L, queries, offset) if causal else L }};
{% for name, count in (("q", queries * D), ("k", keys * D), ("v", keys * DV)) %}
  {% for i in range(0, count, threads) %}var {{ name }}{{ loop.index0 }} = vec4f(); {% endfor +%}
{% endfor %}
{% for r in rows %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  // One lane for each of the thread's queries.
  var peak = vec4f({{ lowest }});
  var total = vec4f();

{{ fetch("q", "top", S, queries, D) }}
{{ fetch("k", "0u", "end", keys, D) }}
{% call(x) stash("q", queries, D) %}q_tile[row * {{ pitch }}u + column] = {{ x }} * {{ scale }};{% endcall %}
  for (var first = 0u; first < end; first += {{ keys }}u) {
    // Keys are shuffled so that neighbouring threads read different banks.
{% call(x) stash("k", keys, D) %}kv_tile[(row % 4u * {{ TX }}u + row / 4u) * {{ pitch }}u + column] = {{ x }};{% endcall %}
    workgroupBarrier();
{{ fetch("v", "first", "end", keys, DV) }}
    let key = first + 4u * tx;
{% for r in rows %}
    var score{{ r }} = vec4f();
  {% if masked %}
    var bias{{ r }} = vec4f();
    if (key < end) { bias{{ r }} = load_mask(batch, head, min(top + ty + {{ r * TY }}u, {{ S }} - 1u), key); }
  {% endif %}
{% endfor %}
{% set step = 4 if D % 4 == 0 else (2 if D % 2 == 0 else 1) %}
    for (var d = 0u; d < {{ D }}u; d += {{ step }}u) {
{% for u in range(step) %}
      {
        let four = transpose(mat4x4f({% for e in range(4) %}kv_tile[(tx + {{ e * TX }}u) * {{ pitch }}u + d + {{ u }}u], {% endfor %}));
  {% for r in rows %}
        let query{{ r }} = q_tile[(ty + {{ r * TY }}u) * {{ pitch }}u + d + {{ u }}u];
        {% for e in range(4) %}score{{ r }} = fma(vec4f(query{{ r }}[{{ e }}]), four[{{ e }}], score{{ r }}); {% endfor +%}
  {% endfor %}
      }
{% endfor %}
    }
    var mine = peak;
{% for r in rows %}
    let limit{{ r }} = {{ "min(end, top + ty + %du + %s)" % (r * TY + 1, offset) if causal else "end" }};
  {% if fills_below %}
    score{{ r }} = select(score{{ r }}, vec4f(), bias{{ r }} < vec4f({{ fills_below }}));
  {% endif %}
    score{{ r }} = select(vec4f({{ lowest }}), score{{ r }}{{ " + bias%d" % r if masked }}, key + vec4u(0u, 1u, 2u, 3u) < vec4u(limit{{ r }}));
    mine[{{ r }}] = max(max(mine[{{ r }}], max(score{{ r }}.x, score{{ r }}.y)), max(score{{ r }}.z, score{{ r }}.w));
{% endfor %}
    shares[thread] = mine;
    workgroupBarrier();
{% for i in range(TX) %}
    mine = max(mine, shares[ty * {{ TX }}u + {{ i }}u]);
{% endfor %}
    // Until a query has met a key that is not masked, there is no maximum to subtract.
    let shift = select(mine, vec4f(), bitcast<vec4u>(mine) == vec4u(0xff800000u));
    let decay = exp(peak - shift);
    peak = mine;
    total *= decay;
{% for r in rows %}
    let weights{{ r }} = exp(score{{ r }} - shift[{{ r }}]);
    total[{{ r }}] += (weights{{ r }}.x + weights{{ r }}.y) + (weights{{ r }}.z + weights{{ r }}.w);
    p_tile[(ty + {{ r * TY }}u) * {{ TX + 1 }}u + tx] = weights{{ r }};
    {% for c in range(columns) %}sum{{ r }}_{{ c }} *= decay[{{ r }}]; {% endfor +%}
{% endfor %}
{% call(x) stash("v", keys, DV) %}kv_tile[row * {{ DV }}u + column] = {{ x }};{% endcall %}
    workgroupBarrier();
{{ fetch("k", "first + %du" % keys, "end", keys, D) }}
{% set unroll = 2 if columns <= 2 else 1 %}
    for (var j = 0u; j < {{ TX }}u; j += {{ unroll }}u) {
{% for u in range(unroll) %}
      {
  {% for r in rows %}
        let p{{ r }} = p_tile[(ty + {{ r * TY }}u) * {{ TX + 1 }}u + j + {{ u }}u];
  {% endfor %}
  {% for c in range(columns) %}
    {% for e in range(4) %}
        let value{{ c }}_{{ e }} = kv_tile[(4u * j + {{ 4 * u + e }}u) * {{ DV }}u + min(tx + {{ c * TX }}u, {{ DV - 1 }}u)];
        {% for r in rows %}sum{{ r }}_{{ c }} = fma(vec4f(p{{ r }}[{{ e }}]), value{{ c }}_{{ e }}, sum{{ r }}_{{ c }}); {% endfor +%}
    {% endfor %}
  {% endfor %}
      }
{% endfor %}
    }
    workgroupBarrier();
  }

  shares[thread] = total;
  workgroupBarrier();
  total = {% for i in range(TX) %}{{ " + " if i }}shares[ty * {{ TX }}u + {{ i }}u]{% endfor %};
  let unmatched = bitcast<vec4u>(total) == vec4u();
  let reciprocal = select(1.0 / total, vec4f({{ empty }}), unmatched);
{% for r in rows %}
  {% for c in range(columns) %}
  if (top + ty + {{ r * TY }}u < {{ S }} && tx + {{ c * TX }}u < {{ DV }}u) {
    store_y(batch, head, top + ty + {{ r * TY }}u, (tx + {{ c * TX }}u) * 4u, sum{{ r }}_{{ c }} * reciprocal[{{ r }}]);
  }
  {% endfor %}
{% endfor %}
}
