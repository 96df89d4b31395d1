{# softmax(q k^T * scale + mask) v for a block of queries, by an online softmax over blocks of
   keys: no score reaches memory. A thread has TM queries; of each key block it scores 4 keys,
   and of the result it sums every TX-th vector. A head passes through workgroup memory 16 vectors
   at a time, in slabs of 4: first the queries and keys, then the weights and values in their place.
   With `partial`, a workgroup takes one `chunk` of the keys, and leaves its sums to be merged.
   With `rolled` the code is short: loops stay loops, and nothing is fetched ahead.
   Sizes below count vectors. #}
{% from "parts/attention.wgsl" import block_position, cap, first_key, store_result with context %}
{% from "parts/tiles.wgsl" import each_vector, registers, multiply_add, repeat %}
{% set threads, queries, keys = TX * TY, TM * TY, 4 * TX %}
{% set rows = range(TM) %}
{% set columns, key_slabs = -(-DV // TX), TX // 4 %}
{% set slabs = range(-(-D // 4)) | batch(4) | list %}
{% set strips = range(columns) | batch(16 // TX) | list %}
{# Whatever differs between threads has dims of its own, as in the matmul. #}
var<workgroup> by_query: array<array<array<array<vec4f, 4>, {{ TY }}>, {{ TM }}>, {{ [slabs[0] | length, key_slabs] | max }}>;
var<workgroup> by_key: array<array<array<vec4f, {{ TX + 1 }}>, 16>, {{ [slabs[0] | length, strips[0] | length * key_slabs] | max }}>;
var<workgroup> shares: array<array<vec4f, {{ TX }}>, {{ TY }}>;

{# Rows and vectors past the end repeat the last ones, which then count for nothing.
   When `rolled`, the code for one slab or column is a loop's body, since FXC's time for each store
   grows with the size of the array. #}
{% macro fetch_slabs(some, key_start) %}
  {% for name, count, start, stop in (("q", queries, "top", S), ("k", keys, key_start, "end")) %}{% for slab in some %}
    {% call(i) each_vector(count, 4, threads) %}
      {{ name }}{{ slab % 4 }}_{{ i }} = fetch_{{ name }}(batch, head, min({{ start }} + tile_row, {{ stop }} - 1u), 4u * min({{ 4 * slab }}u{{ " + 4u * slab" if rolled }} + tile_column, {{ D - 1 }}u));
    {% endcall %}
  {% endfor %}{% endfor %}
{% endmacro %}
{% macro stash_slabs(some) %}
  {% for slab in some %}{% call(i) each_vector(queries, 4, threads) %}
      by_query[{{ "slab" if rolled else slab % 4 }}][tile_row / {{ TY }}u][tile_row % {{ TY }}u][tile_column] = finish_q(q{{ slab % 4 }}_{{ i }});
  {% endcall %}{% endfor %}
  {% for slab in some %}{% call(i) each_vector(keys, 4, threads) %}
      by_key[{{ "slab" if rolled else slab % 4 }}][thread % 16u][tile_row / 4u] = finish_k(k{{ slab % 4 }}_{{ i }});
  {% endcall %}{% endfor %}
{% endmacro %}
{% macro fetch_strip(strip) %}
  {% for c in strip %}{% call(i) each_vector(keys, TX, threads) %}
      v{{ c - strip[0] }}_{{ i }} = fetch_v(batch, head, min(first + tile_row, end - 1u), 4u * min(tile_column + {{ c * TX }}u{{ " + c * %du" % TX if rolled }}, {{ DV - 1 }}u));
  {% endcall %}{% endfor %}
{% endmacro %}
{# Open a loop over whole slabs, and run the caller's code for each vector `u` of a slab. FXC is
   slow on nested loops, so when `rolled` the first loop counts the vectors too. #}
{% macro for_slabs(count) -%}
  {% if rolled -%}
    for (var place = 0u; place < {{ 4 * count }}u; place++) { let slab = place / 4u; let u = place % 4u;
  {%- else -%}
    for (var slab = 0u; slab < {{ count }}u; slab++) {
  {%- endif %}
{%- endmacro %}
{% macro each_of_slab(depth) %}
{{ caller() if rolled and depth == 4 else repeat("u", depth, rolled, caller=caller) -}}
{% endmacro %}
{% macro score(slab, depth) %}
  {% call each_of_slab(depth) %}
        let four = transpose(mat4x4f({% for e in range(4) %}by_key[{{ slab }}][{{ 4 * e }}u + u][tx], {% endfor %}));
    {% for r in rows %}
        let query{{ r }} = by_query[{{ slab }}][{{ r }}][ty][u];
        {% for e in range(4) %}{{ multiply_add(["score%d" % r], "query%d[%d]" % (r, e), ["four[%d]" % e]) }}{% endfor %}
    {% endfor %}
  {% endcall %}
{% endmacro %}

fn body(group: u32, thread: u32) {
{{ block_position(queries, keys) }}
  let tx = thread % {{ TX }}u;
  let ty = thread / {{ TX }}u;
{% for slab in slabs[0] %}
{{ registers("q%d_" % slab, "Fetched_q", queries, 4, threads) }}
{{ registers("k%d_" % slab, "Fetched_k", keys, 4, threads) }}
{% endfor %}
{% for c in strips[0] %}
{{ registers("v%d_" % c, "Fetched_v", keys, TX, threads) }}
{% endfor %}
{% for r in rows %}
  {% for c in range(columns) %}var sum{{ r }}_{{ c }} = vec4f(); {% endfor +%}
{% endfor %}
  // One lane for each of the thread's queries.
  var peak = vec4f({{ lowest }});
  var total = vec4f();

  if (start < end) {
{{ fetch_slabs(slabs[0], "start") if not rolled }}
  }
  for (var first = start; first < end; first += {{ keys }}u) {
    let key = first + 4u * tx;
    {% for r in rows %}var score{{ r }} = vec4f(); {% endfor +%}
{% for some in slabs %}
  {% set depth = [D - 4 * some[0], 16] | min %}
    {{ "workgroupBarrier();" if not loop.first }}
{{ "for (var slab = 0u; slab < %du; slab++) {" % (some | length) ~ fetch_slabs(some[:1], "first") if rolled }}
{{ stash_slabs(some[:1]) ~ "}" if rolled else stash_slabs(some) }}
    workgroupBarrier();
  {% if not rolled %}
{{ fetch_strip(strips[0]) if loop.last else fetch_slabs(loop.nextitem, "first") }}
  {% endif %}
  {% for r in rows if masked and some == slabs[-1] %}
    let bias{{ r }} = score_biases(load_mask(batch, head, min(top + ty + {{ r * TY }}u, {{ S }} - 1u), min(key, (end - 1u) / 4u * 4u)));
  {% endfor %}
  {% if depth >= 4 %}
    {{ for_slabs(depth // 4) }}
{{ score("slab", 4) }}
    }
  {% endif %}
{{ score(depth // 4, depth % 4) if depth % 4 }}
{% endfor %}
    var mine = peak;
{% for r in rows %}
    let limit{{ r }} = {{ "min(end, top + ty + %du + %s)" % (r * TY + 1, offset) if causal else "end" }};
    score{{ r }} *= {{ scale }};
  {% if capped %}
{{ cap("score%d" % r) }}
  {% endif %}
  {% if window %}
    score{{ r }} = select(score{{ r }}, vec4f({{ lowest }}), key + vec4u(0u, 1u, 2u, 3u) < vec4u({{ first_key("top + ty + %du + %s" % (r * TY, offset)) }}));
  {% endif %}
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
{{ "for (var c = 0u; c < %du; c++) {" % (strip | length) ~ fetch_strip(strip[:1]) if rolled }}
  {% for c in range(1 if rolled else strip | length) %}{% for first in range(0, keys, TY) %}
    by_key[{{ "c * %du + " % key_slabs if rolled }}{{ c * key_slabs + first // 16 }}][ty + {{ first % 16 }}u][tx] = select(vec4f(), finish_v(v{{ c }}_{{ loop.index0 }}), first + ty + {{ first }}u < end);
  {% endfor %}{% endfor %}
    {{ "} " if rolled }}workgroupBarrier();
  {% if not rolled %}
{{ fetch_slabs(slabs[0], "first + %du" % keys) if loop.last else fetch_strip(loop.nextitem) }}
  {% endif %}
    {{ for_slabs(key_slabs) }}
  {% call each_of_slab(4) %}
    {% for c in strip %}{% for e in range(4) %}
        let value{{ c }}_{{ e }} = by_key[slab + {{ (c - strip[0]) * key_slabs }}u][4u * u + {{ e }}u][tx];
    {% endfor %}{% endfor %}
    {% for r in rows %}
        let p{{ r }} = by_query[slab][{{ r }}][ty][u];
        {% for e in range(4) %}{% for c in strip %}{{ multiply_add(["sum%d_%d" % (r, c)], "p%d[%d]" % (r, e), ["value%d_%d" % (c, e)]) }}{% endfor %}{% endfor %}
    {% endfor %}
  {% endcall %}
    }
    workgroupBarrier();
{% endfor %}
  }

  shares[ty][tx] = total;
  workgroupBarrier();
  total = {% for i in range(TX) %}{{ " + " if i }}shares[ty][{{ i }}]{% endfor %};
{% for r in rows %}
  if (top + ty + {{ r * TY }}u < {{ S }}) {
  {% for c in range(columns) %}
    if (tx + {{ c * TX }}u < {{ DV }}u) {
{{ store_result("head", "top + ty + %du" % (r * TY), "(tx + %du) * 4u" % (c * TX), "sum%d_%d" % (r, c), "peak[%d]" % r, "total[%d]" % r, partial) }}
    }
  {% endfor %}
  }
{% endfor %}
}
