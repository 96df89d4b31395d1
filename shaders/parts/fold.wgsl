{# Reductions across a workgroup's threads. `shape` is a `Fold` (ops/kernels/folds.py).
   Threads of one subgroup combine by shuffles, and the subgroups through workgroup memory. #}

{# Declares the fold `name` of `copies` values of type T, by the function `combine`. A struct lists
   its `fields`, as shuffles take only numbers. Each fold runs once: its memory is not reused. #}
{% macro declare_fold(name, shape, T, combine, copies=1, fields=[""]) %}
  {% set runs, lines = shape.threads // (shape.count * shape.stride), shape.shared // shape.last %}
  {% set member = "thread / %du %% %du" % (shape.stride, shape.count) %}
  {% macro cell(line, place) %}{{ name }}_shares[copy][thread / {{ shape.count * shape.stride }}u][{{ line }}][{{ place }}][thread % {{ shape.stride }}u]{% endmacro %}
fn {{ name }}_shuffled(mine: {{ T }}) -> {{ T }} {
  var total = mine;
  {% for level in range(shape.shuffled.bit_length() - 1) %}
  total = {{ combine }}(total, {{ T if fields[0] }}({% for field in fields %}{{ ", " if not loop.first }}subgroupShuffleXor(total{{ field }}, {{ shape.stride * 2 ** level }}u){% endfor %}));
  {% endfor %}
  return total;
}
var<workgroup> {{ name }}_shares: array<array<array<array<array<{{ T }}, {{ shape.stride }}>, {{ shape.last }}>, {{ lines }}>, {{ runs }}>, {{ copies }}>;
fn {{ name }}_share(copy: u32, thread: u32, mine: {{ T }}) {
  let total = {{ name }}_shuffled(mine);
  let part = {{ member }} / {{ shape.shuffled }}u;
  if ({{ member }} % {{ shape.shuffled }}u == 0u) { {{ cell("part / %du" % shape.last, "part %% %du" % shape.last) }} = total; }
}
  {% if lines > 1 %}
fn {{ name }}_gather(copy: u32, thread: u32) {
  let place = {{ member }};
  if (place < {{ shape.last }}u) {
    var total = {{ cell(0, "place") }};
  {% if shape.rolled %}
    for (var line = 1u; line < {{ lines }}u; line++) { total = {{ combine }}(total, {{ cell("line", "place") }}); }
  {% else %}
    {% for line in range(1, lines) %}total = {{ combine }}(total, {{ cell(line, "place") }}); {% endfor +%}
  {% endif %}
    {{ cell(0, "place") }} = total;
  }
}
  {% endif %}
// The result of the run of threads that `thread` is in. Any thread may ask.
fn {{ name }}_total(copy: u32, thread: u32) -> {{ T }} {
  var total = {{ cell(0, 0) }};
  {% if shape.rolled %}
  for (var place = 1u; place < {{ shape.last }}u; place++) { total = {{ combine }}(total, {{ cell(0, "place") }}); }
  {% else %}
  {% for place in range(1, shape.last) %}total = {{ combine }}(total, {{ cell(0, place) }}); {% endfor +%}
  {% endif %}
  return total;
}
{% endmacro %}

{# Runs folds with the same barriers, up to `NAME_total`. Each is (name, shape, its values). #}
{% macro run_folds(folds) %}
  {% for name, shape, values in folds %}{% for value in values %}
  {{ name }}_share({{ loop.index0 }}u, thread, {{ value }});
  {% endfor %}{% endfor %}
  workgroupBarrier();
  {% for name, shape, values in folds if shape.last < shape.shared %}
    {% for value in values %}
  {{ name }}_gather({{ loop.index0 }}u, thread);
    {% endfor %}
  {{ "workgroupBarrier();" if loop.last }}
  {% endfor %}
{% endmacro %}

{# Replaces each of the variables with its run's result, in the threads where `wanted` holds. #}
{% macro fold_in_place(name, shape, variables, wanted="") %}
  {% if shape.shared == 1 %}
    {% for variable in variables %}
  {{ variable }} = {{ name }}_shuffled({{ variable }});
    {% endfor %}
  {% else %}
{{ run_folds([(name, shape, variables)]) }}
  {{ "if (%s)" % wanted if wanted }} {
    {% for variable in variables %}
    {{ variable }} = {{ name }}_total({{ loop.index0 }}u, thread);
    {% endfor %}
  }
  {% endif %}
{% endmacro %}
