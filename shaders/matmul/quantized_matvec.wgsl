{# One row of x times quantized weights [rows, K]. A thread takes four rows of weights, and TX
   threads split K, a block each at a time. x is staged `chunk` blocks at a time, each thread
   taking pieces of `V` vectors. It `restages` if a row has more blocks than that.
   The code is kept short: a token runs each layer's kernels once, and when together they outgrow
   the instruction cache, each takes twice as long.
   Weights of several types, such as Q, K and V, have one decoder each, and so has a workgroup.
   With `raw_loads`, x is computed from the RMS norm of `raw`, and the first strip stores it. #}
{% from "parts/experts.wgsl" import declare_vector_decoder with context %}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place, run_folds %}
{% from "parts/matmul.wgsl" import declare_epilogue with context %}
{% import "parts/strip_%s.wgsl" % ("int16" if int16 else "float") as arithmetic with context %}
{% set TY, V = threads // TX, 2 if int16 else 1 %}
{% set pieces = 8 // V %}
{% set x_loads = range(0, pieces * chunk, threads) %}
{{ arithmetic.declare() }}
{{ declare_fold("sums", along_k, "vec4f", "plus4") }}
{{ declare_fold("squares", everyone, "f32", "plus") if norm }}
{{ declare_fold("raw_squares", everyone, "f32", "plus") if raw_loads }}
{{ declare_epilogue(gate) }}

{# Blocks past the end repeat the last one, and meet zeros. A table of blocks has whole quads. #}
{% macro fetch_weights(d, n, first) %}
  {% set W = d.bits // 4 %}
    let block = min({{ first }} + tx, {{ blocks }} - 1u);
  {% for r in range(4) %}
    {% for w in range(W) %}
    next{{ r }}_{{ w }} = bitcast<vec4u>(load_codes{{ n }}({{ ("row + %du" if d.kind else "min(row + %du, last)") % r }}, block * {{ 4 * W }}u + {{ 4 * w }}u));
    {% endfor %}
  {% endfor %}
    next_scales = fetch_scales{{ n }}(block / {{ group_blocks }}, row);
{% endmacro %}

{% macro fetch_chunk(first) %}
  {% for i in x_loads %}
    let k{{ i }} = {{ 4 * V }}u * min({{ pieces }}u * {{ first }} + thread + {{ i }}u, {{ pieces }}u * {{ blocks }} - 1u);
    {% for v in range(V) %}
    next_x{{ i }}_{{ v }} = fetch_x(m, k{{ i }} + {{ 4 * v }}u);
    {{ "next_raw%d_%d = fetch_raw(m, k%d + %du);" % (i, v, i, 4 * v) if raw_loads }}
    {{ "next_gain%d_%d = fetch_gain(k%d + %du);" % (i, v, i, 4 * v) if norm }}
    {% endfor %}
  {% endfor %}
{% endmacro %}

{% macro at_chunk(block) %}{{ "if (%s %% %du == 0u)" % (block, chunk) if chunk > TX }}{% endmacro %}

{% macro stage_chunk(d, stores) %}
  {% for i in x_loads %}
    {{ "if (thread < %du)" % (pieces * chunk - i) if i + threads > pieces * chunk }} {
      let piece = thread + {{ i }}u;
      let place = {{ pieces }}u * first + piece;
      let is_inside = place < {{ pieces }}u * {{ blocks }};
    {% for v in range(V) %}
      let plain{{ v }} = select(vec4f(), finish_x(next_x{{ i }}_{{ v }}{{ ", finish_raw(next_raw%d_%d) * raw_factor" % (i, v) if raw_loads }}), is_inside);
      {{ "if (top == 0u && is_inside) { store_kept(m, %du * place + %du, plain%d); }" % (4 * V, 4 * v, v) if stores }}
      {{ "square += dot(plain%d, plain%d);" % (v, v) if norm }}
      let x{{ v }} = plain{{ v }}{{ " * finish_gain(next_gain%d_%d)" % (i, v) if norm }};
    {% endfor %}
{{ arithmetic.stage(d) }}
    }
  {% endfor %}
    workgroupBarrier();
{% endmacro %}

{# A workgroup's strip of a decoder's N rows. Other decoders have `before` strips, and the columns
   of the result up to `start`. #}
{% macro run_strip(d, n, N, before, start) %}
  {% set W, stores = d.bits // 4, raw_loads and not before %}
  {{ "own_row = m;" if experts }}
  let top = (strip - {{ before }}u) * {{ 4 * TY }}u;
  let tx = thread % {{ TX }}u;
  let last = {{ N }} - 1u;
  let row = 4u * min(top / 4u + thread / {{ TX }}u, last / 4u);
  var sum = vec4f();
  var square = 0.0;
  {% for r in range(4) %}{% for w in range(W) %}var next{{ r }}_{{ w }} = vec4u(); {% endfor %}{% endfor +%}
  var next_scales = Fetched_scales{{ n }}();
  {% for name in ["x"] + ["gain"] * norm + ["raw"] * (raw_loads > 0) %}
  {% for i in x_loads %}{% for v in range(V) %}var next_{{ name }}{{ i }}_{{ v }} = Fetched_{{ name }}(); {% endfor %}{% endfor +%}
  {% endfor %}
  {
{{ fetch_weights(d, n, "0u") }}
{{ fetch_chunk("0u") }}
  }
  {% if raw_loads %}
  var raw_square = 0.0;
    {% for i in range(0, raw_loads * threads, threads) %}
  let raw{{ i }} = finish_raw(fetch_raw(m, 4u * min(thread + {{ i }}u, 8u * {{ blocks }} - 1u)));
  raw_square += select(0.0, dot(raw{{ i }}, raw{{ i }}), thread + {{ i }}u < 8u * {{ blocks }});
    {% endfor %}
{{ fold_in_place("raw_squares", everyone, ["raw_square"]) }}
  let raw_factor = inverseSqrt(raw_square / f32(32u * {{ blocks }}) + {{ raw_epsilon }});
  {% endif %}
  {% if not restages %}
  {
    let first = 0u;
{{ stage_chunk(d, stores) }}
  }
  {% endif %}
  {{ "for (var first = 0u; first < %s; first += %du) {" % (blocks, TX) if repeats else "{ let first = 0u;" }}
  {% if restages %}
    {{ at_chunk("first") }} {
{{ stage_chunk(d, stores) }}
    }
  {% endif %}
    {% for r in range(4) %}{% for w in range(W) %}let words{{ r }}_{{ w }} = next{{ r }}_{{ w }}; {% endfor %}{% endfor +%}
    let scales = next_scales;
    let following = first + {{ TX }}u;
  {% if repeats %}
    if (following < {{ blocks }}) {
{{ fetch_weights(d, n, "following") }}
    {% if restages %}
      {{ at_chunk("following") }} {
{{ fetch_chunk("following") }}
      }
    {% endif %}
    }
  {% endif %}
    let own = {{ "(first + tx) %% %du" % chunk if chunk > TX else "tx" }};
{{ arithmetic.accumulate(d, n) }}
    {{ at_chunk("following") ~ " { workgroupBarrier(); }" if restages }}
  }

{{ run_folds([("sums", along_k, ["sum"])] + ([("squares", everyone, ["square"])] if norm else [])) }}
  {% set parts = 2 if gate else 1 %}
  let column = top + {{ 4 * parts }}u * thread;
  if (thread < {{ TY // parts }}u && column < {{ N }}) {
    let factor = {{ "inverseSqrt(squares_total(0u, 0u) / f32(32u * %s) + %s)" % (blocks, epsilon) if norm else "1.0" }};
    store_sums(0u, m, column{{ " + %du" % start if start }}{% for part in range(parts) %}, sums_total(0u, ({{ parts }}u * thread + {{ part }}u) * {{ TX }}u) * factor{% endfor %});
  }
{% endmacro %}

{% for d in decoders %}
{{ declare_vector_decoder(d, loop.index0 or "") }}
{% endfor %}
fn body(group: u32, thread: u32) {
{# Rows that meet the same weights run together, so that the cache serves all but the first. With
   experts, each row has its own. #}
  let m = {{ "group / %s" % strip_count if experts else "group %% %s" % M }};
  let strip = {{ "group %% %s" % strip_count if experts else "group / %s" % M }};
{% if decoders | length == 1 %}
{{ run_strip(decoders[0], "", N, 0, 0) }}
{% else %}
  {% for d in decoders %}
  {{ "if (strip < %du)" % strips[loop.index] if not loop.last }} {
{{ run_strip(d, loop.index0 or "", "%du" % d.rows, strips[loop.index0], decoders[:loop.index0] | sum("rows")) }}
  } {{ "else" if not loop.last }}
  {% endfor %}
{% endif %}
}
