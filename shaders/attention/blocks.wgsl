{# softmax(q k^T * scale + mask) v for a block of queries, by an online softmax over blocks of
   keys: no score reaches memory. A thread has TM queries; of each key block it scores 4 keys,
   and of the result it sums every TX-th vector. A head passes through workgroup memory 16 vectors
   at a time, in slabs of 4: first the queries and keys, then the weights and values in their place.
   With `partial`, a workgroup takes one `chunk` of the keys, and leaves its sums to be merged.
   Sizes below count vectors. #}
{% set threads, queries, keys = TX * TY, TM * TY, 4 * TX %}
{% set rows, each = range(TM), threads // 4 %}
{% set columns, key_slabs = -(-DV // TX), TX // 4 %}
{% set slabs = range(-(-D // 4)) | batch(4) | list %}
{% set strips = range(columns) | batch(16 // TX) | list %}
{# Whatever differs between threads has dims of its own, as in the matmul. #}
var<workgroup> by_query: array<array<array<array<vec4f, 4>, {{ TY }}>, {{ TM }}>, {{ [slabs[0] | length, key_slabs] | max }}>;
var<workgroup> by_key: array<array<array<vec4f, {{ TX + 1 }}>, 16>, {{ [slabs[0] | length, strips[0] | length * key_slabs] | max }}>;
var<workgroup> shares: array<array<vec4f, {{ TX }}>, {{ TY }}>;

{# Calls back for each load that a thread makes of the queries or keys in some slabs. #}
{% macro loads(some) %}
  {% for name, count in (("q", queries), ("k", keys)) %}{% for slab in some %}{% for first in range(0, count, each) %}
    {{ "if (thread / 4u < %du)" % count if count < each }} { {{ caller(name, "%s%d_%d" % (name, slab % 4, first), slab, first) }} }
  {% endfor %}{% endfor %}{% endfor %}
{% endmacro %}
{# Rows and vectors past the end repeat the last ones, which then count for nothing. #}
{% macro fetch_slabs(some, first_key) %}
  {% call(name, held, slab, first) loads(some) -%}
    {% set start, stop = ("top", S) if name == "q" else (first_key, "end") -%}
    {{ held }} = fetch_{{ name }}(batch, head, min({{ start }} + thread / 4u + {{ first }}u, {{ stop }} - 1u), 4u * min({{ 4 * slab }}u + thread % 4u, {{ D - 1 }}u));
  {%- endcall %}
{% endmacro %}
{% macro stash_slabs(some) %}
  {% call(name, held, slab, first) loads(some) -%}
    let row = thread / 4u + {{ first }}u;
    {%- if name == "q" %} by_query[{{ slab % 4 }}][row / {{ TY }}u][row % {{ TY }}u][thread % 4u]
    {%- else %} by_key[{{ slab % 4 }}][thread % 16u][row / 4u]{% endif %} = finish_{{ name }}({{ held }});
  {%- endcall %}
{% endmacro %}
{% macro fetch_strip(strip) %}
  {% for c in strip %}{% for first in range(0, keys, TY) %}
    v{{ c - strip[0] }}_{{ first }} = fetch_v(batch, head, min(first + ty + {{ first }}u, end - 1u), 4u * min(tx + {{ c * TX }}u, {{ DV - 1 }}u));
  {% endfor %}{% endfor %}
{% endmacro %}
{% macro score(slab, depth) %}
  {% for u in range(depth) %}
      {
        let four = transpose(mat4x4f({% for e in range(4) %}by_key[{{ slab }}][{{ 4 * e + u }}][tx], {% endfor %}));
    {% for r in rows %}
        let query{{ r }} = by_query[{{ slab }}][{{ r }}][ty][{{ u }}];
        {% for e in range(4) %}score{{ r }} = fma(vec4f(query{{ r }}[{{ e }}]), four[{{ e }}], score{{ r }}); {% endfor +%}
    {% endfor %}
      }
  {% endfor %}
{% endmacro %}

fn body(group: u32, thread: u32) {
{% if causal %}
  // The last queries see the most keys, so they start first.
  let top = ({{ blocks }} - 1u - group / {{ layers }} % {{ blocks }}) * {{ queries }}u;
  let layer = group % {{ layers }};
{% else %}
  let top = group % {{ blocks }} * {{ queries }}u;
  let layer = group / {{ blocks }} % {{ layers }};
{% endif %}
  let head = layer % {{ heads }};
  let batch = layer / {{ heads }};
  let tx = thread % {{ TX }}u;
  let ty = thread / {{ TX }}u;
  let visible = {{ "min(%s, top + %du + %s)" % (L, queries, offset) if causal else L }};
{% if partial %}
  let split = group / {{ blocks }} / {{ layers }};
  let start = split * {{ chunk }};
  let end = min(start + {{ chunk }}, visible);
{% else %}
  let start = 0u;
  let end = visible;
{% endif %}
{% for slab in slabs[0] %}
  {% for first in range(0, queries, each) %}var q{{ slab }}_{{ first }} = Held_q(); {% endfor +%}
  {% for first in range(0, keys, each) %}var k{{ slab }}_{{ first }} = Held_k(); {% endfor +%}
{% endfor %}
{% for c in strips[0] %}
  {% for first in range(0, keys, TY) %}var v{{ c }}_{{ first }} = Held_v(); {% endfor +%}
{% endfor %}
{% for r in rows %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  // One lane for each of the thread's queries.
  var peak = vec4f({{ lowest }});
  var total = vec4f();

  if (start < end) {
{{ fetch_slabs(slabs[0], "start") }}
  }
  for (var first = start; first < end; first += {{ keys }}u) {
    let key = first + 4u * tx;
    {% for r in rows %}var score{{ r }} = vec4f(); {% endfor +%}
{% for some in slabs %}
  {% set depth = [D - 4 * some[0], 16] | min %}
    {{ "workgroupBarrier();" if not loop.first }}
{{ stash_slabs(some) }}
    workgroupBarrier();
{{ fetch_strip(strips[0]) if loop.last else fetch_slabs(loop.nextitem, "first") }}
  {% for r in rows if masked and some == slabs[-1] %}
    let bias{{ r }} = load_mask(batch, head, min(top + ty + {{ r * TY }}u, {{ S }} - 1u), min(key, (end - 1u) / 4u * 4u));
  {% endfor %}
  {% if depth >= 4 %}
    for (var slab = 0u; slab < {{ depth // 4 }}u; slab++) {
{{ score("slab", 4) }}
    }
  {% endif %}
{{ score(depth // 4, depth % 4) }}
{% endfor %}
    var mine = peak;
{% for r in rows %}
    let limit{{ r }} = {{ "min(end, top + ty + %du + %s)" % (r * TY + 1, offset) if causal else "end" }};
    score{{ r }} *= {{ scale }};
  {% if fills_below %}
    score{{ r }} = select(score{{ r }}, vec4f(), bias{{ r }} < vec4f({{ fills_below }}));
  {% endif %}
    score{{ r }} = select(vec4f({{ lowest }}), score{{ r }}{{ " + bias%d" % r if masked }}, key + vec4u(0u, 1u, 2u, 3u) < vec4u(limit{{ r }}));
    mine[{{ r }}] = max(max(mine[{{ r }}], max(score{{ r }}.x, score{{ r }}.y)), max(score{{ r }}.z, score{{ r }}.w));
{% endfor %}
    shares[ty][tx] = mine;
    workgroupBarrier();
    {% for i in range(TX) %}mine = max(mine, shares[ty][{{ i }}]); {% endfor +%}
    let shift = vec4f({% for i in range(4) %}softmax_shift(mine[{{ i }}]), {% endfor %});
    let decay = exp(peak - shift);
    peak = mine;
    total *= decay;
{% for r in rows %}
    let weights{{ r }} = exp(score{{ r }} - shift[{{ r }}]);
    total[{{ r }}] += (weights{{ r }}.x + weights{{ r }}.y) + (weights{{ r }}.z + weights{{ r }}.w);
    by_query[tx / 4u][{{ r }}][ty][tx % 4u] = weights{{ r }};
    {% for c in range(columns) %}sum{{ r }}_{{ c }} *= decay[{{ r }}]; {% endfor +%}
{% endfor %}
{% for strip in strips %}
  {% for c in range(strip | length) %}{% for first in range(0, keys, TY) %}
    by_key[{{ c * key_slabs + first // 16 }}][ty + {{ first % 16 }}u][tx] = select(vec4f(), finish_v(v{{ c }}_{{ first }}), first + ty + {{ first }}u < end);
  {% endfor %}{% endfor %}
    workgroupBarrier();
{{ fetch_slabs(slabs[0], "first + %du" % keys) if loop.last else fetch_strip(loop.nextitem) }}
    for (var slab = 0u; slab < {{ key_slabs }}u; slab++) {
  {% for u in range(4) %}
      {
    {% for c in strip %}{% for e in range(4) %}
        let value{{ c }}_{{ e }} = by_key[slab + {{ (c - strip[0]) * key_slabs }}u][{{ 4 * u + e }}][tx];
    {% endfor %}{% endfor %}
    {% for r in rows %}
        let p{{ r }} = by_query[slab][{{ r }}][ty][{{ u }}];
        {% for e in range(4) %}{% for c in strip %}sum{{ r }}_{{ c }} = fma(vec4f(p{{ r }}[{{ e }}]), value{{ c }}_{{ e }}, sum{{ r }}_{{ c }}); {% endfor %}{% endfor +%}
    {% endfor %}
      }
  {% endfor %}
    }
    workgroupBarrier();
{% endfor %}
  }

  shares[ty][tx] = total;
  workgroupBarrier();
  total = {% for i in range(TX) %}{{ " + " if i }}shares[ty][{{ i }}]{% endfor %};
  let reciprocal = select(1.0 / total, vec4f({{ empty }}), bitcast<vec4u>(total) == vec4u());
{% for r in rows %}
  if (top + ty + {{ r * TY }}u < {{ S }}) {
    let query = top + ty + {{ r * TY }}u;
  {% if partial %}
    let row = (batch * {{ S }} + query) * {{ heads }} + head;
    if (tx == 0u) { store_chunk_weights(split, row, 0u, vec4f(peak[{{ r }}], total[{{ r }}], 0.0, 0.0)); }
  {% endif %}
  {% for c in range(columns) %}
    if (tx + {{ c * TX }}u < {{ DV }}u) {
    {% if partial %}
      store_chunk_sums(split, row, (tx + {{ c * TX }}u) * 4u, sum{{ r }}_{{ c }});
    {% else %}
      store_y(batch, head, query, (tx + {{ c * TX }}u) * 4u, sum{{ r }}_{{ c }} * reciprocal[{{ r }}]);
    {% endif %}
    }
  {% endfor %}
  }
{% endfor %}
}
