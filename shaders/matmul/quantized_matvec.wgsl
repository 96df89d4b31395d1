{# One row of x times quantized weights [rows, K], bound by reading those. A thread takes four rows
   of weights, and TX threads split K, a block each at a time; that much of x is staged.
   The code is kept short: a token runs each layer's kernels once, and when together they outgrow
   the instruction cache, each takes twice as long.
   Weights of several types, such as Q, K and V, have one decoder each, and so has a workgroup.
   With `raw_loads`, x is computed from the RMS norm of `raw`, and the first strip stores it. #}
{% from "parts/experts.wgsl" import declare_vector_decoder with context %}
{% from "parts/fold.wgsl" import declare_fold, run_folds %}
{% from "parts/matmul.wgsl" import declare_epilogue, raw_factor with context %}
{% from "parts/quantized.wgsl" import levels with context %}
{% set TY, x_loads = threads // TX, range(0, 8 * TX, threads) %}
var<workgroup> staged: array<array<vec4f, {{ TX + 1 }}>, 8>;
{{ declare_fold("sums", along_k, "vec4f", "plus4") }}
{{ declare_fold("squares", everyone, "f32", "plus") if norm }}
{{ declare_fold("raw_squares", everyone, "f32", "plus") if raw_loads }}
{{ declare_epilogue(gate) }}

{# Blocks past the end repeat the last one, and meet zeros. #}
{% macro fetch(d, n, first) %}
  {% set W = d.bits // 4 %}
    let block = min({{ first }} + tx, {{ blocks }} - 1u);
  {% for r in range(4) %}
    {% for w in range(W) %}
    next{{ r }}_{{ w }} = bitcast<vec4u>(load_codes{{ n }}(min(row + {{ r }}u, last), block * {{ 4 * W }}u + {{ 4 * w }}u));
    {% endfor %}
  {% endfor %}
    next_scales = fetch_scales{{ n }}(block / {{ group_blocks }}, row);
  {% for i in x_loads %}
    let k{{ i }} = 4u * min(8u * {{ first }} + thread + {{ i }}u, 8u * {{ blocks }} - 1u);
    next_x{{ i }} = fetch_x(m, k{{ i }});
    {{ "next_raw%d = fetch_raw(m, k%d);" % (i, i) if raw_loads }}
    {{ "next_gain%d = fetch_gain(k%d);" % (i, i) if norm }}
  {% endfor %}
{% endmacro %}

{% macro accumulate(finish) %}
    sum = fma(vec4f({% for r in range(4) %}part{{ r }}.x + part{{ r }}.y, {% endfor %}), {{ finish }}(scales), sum);
{% endmacro %}

{# A workgroup's strip of a decoder's N rows. Other decoders have `before` strips, and the columns
   of the result up to `start`. #}
{% macro strip(d, n, N, before, start) %}
  {% set W = d.bits // 4 %}
  let m = group % {{ M }};
  {{ "own_row = m;" if experts }}
  let top = {{ "(group / %s - %du)" % (M, before) if before else "group / " ~ M }} * {{ 4 * TY }}u;
  let tx = thread % {{ TX }}u;
  let ty = thread / {{ TX }}u;
  let last = {{ N }} - 1u;
  let row = min(top + ty * 4u, last / 4u * 4u);
  var sum = vec4f();
  var square = 0.0;
  {% for r in range(4) %}{% for w in range(W) %}var next{{ r }}_{{ w }} = vec4u(); {% endfor %}{% endfor +%}
  {% for i in x_loads %}var next_x{{ i }} = Fetched_x(); {{ "var next_gain%d = Fetched_gain(); " % i if norm }}{% endfor +%}
  {% for i in x_loads if raw_loads %}var next_raw{{ i }} = Fetched_raw(); {% endfor +%}
  var next_scales = Fetched_scales{{ n }}();
  {
{{ fetch(d, n, "0u") }}
  }
{% if raw_loads %}
{{ raw_factor("m", "32u * " ~ blocks) }}
{% endif %}
  {{ "for (var first = 0u; first < %s; first += %du) {" % (blocks, TX) if repeats else "{ let first = 0u;" }}
{% for i in x_loads %}
    {{ "if (thread < %du)" % (8 * TX - i) if i + threads > 8 * TX }} {
      let place = 8u * first + thread + {{ i }}u;
      let x = select(vec4f(), finish_x(next_x{{ i }}{{ ", finish_raw(next_raw%d) * raw_factor" % i if raw_loads }}), place < 8u * {{ blocks }});
      {{ "if (top == 0u && place < 8u * %s) { store_kept(m, 4u * place, x); }" % blocks if raw_loads and not before }}
      {{ "square += dot(x, x);" if norm }}
      staged[thread % 8u][(thread + {{ i }}u) / 8u] = x{{ " * finish_gain(next_gain%d)" % i if norm }};
    }
{% endfor %}
    {% for r in range(4) %}{% for w in range(W) %}let words{{ r }}_{{ w }} = next{{ r }}_{{ w }}; {% endfor %}{% endfor +%}
    let scales = next_scales;
    workgroupBarrier();
{% if repeats %}
    if (first + {{ TX }}u < {{ blocks }}) {
{{ fetch(d, n, "(first + %du)" % TX) }}
    }
{% endif %}
    {% for r in range(4) %}var part{{ r }} = vec2f(); {% endfor +%}
{% for j in range(8) %}
  {% if d.has_halves and j == 4 %}
{{ accumulate("finish_scales" ~ n) }}
    {% for r in range(4) %}part{{ r }} = vec2f(); {% endfor +%}
  {% endif %}
    {{ "let high%d = high_bits%s(scales, %du);" % (j // 2, n, j // 2) if d.high_bits and j is even }}
    let four{{ j }} = staged[{{ j }}][tx];
  {% for r in range(4) %}
    let levels{{ j }}_{{ r }} = {{ levels(d, "words%d_%d[%d]" % (r, j * W // 8, j * W // 2 % 4), j % (2 // W), "high%d[%d]" % (j // 2, r)) }};
    part{{ r }} = fma(levels{{ j }}_{{ r }}.zw, four{{ j }}.zw, fma(levels{{ j }}_{{ r }}.xy, four{{ j }}.xy, part{{ r }}));
  {% endfor %}
{% endfor %}
{{ accumulate(("finish_second" if d.has_halves else "finish_scales") ~ n) }}
{% if d.has_offsets %}
    sum = fma(vec4f(dot({% for j in range(8) %}{{ " + " if j }}four{{ j }}{% endfor %}, vec4f(1.0))), finish_second{{ n }}(scales), sum);
{% endif %}
    {{ "workgroupBarrier();" if repeats }}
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
{% if decoders | length == 1 %}
{{ strip(decoders[0], "", N, 0, 0) }}
{% else %}
  {% for d in decoders %}
  {{ "if (group / %s < %du)" % (M, strips[loop.index]) if not loop.last }} {
{{ strip(d, loop.index0 or "", "%du" % d.rows, strips[loop.index0], decoders[:loop.index0] | sum("rows")) }}
  } {{ "else" if not loop.last }}
  {% endfor %}
{% endif %}
}
