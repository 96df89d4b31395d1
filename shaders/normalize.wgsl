{# Softmax and norms over each row of x[rows, n], by `lanes` threads a row. With `held`, each
   thread keeps that many vectors in registers and the row is read once; else it is read again. #}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place %}
{% set lanes, threads = along_row.count, along_row.threads %}
{% macro each_vector(first) %}
  {% for i in range(held) %}
  {
    let k = (lane + {{ i * lanes }}u) * 4u;
    if (live && k < {{ n }}) {
      {{ "x%d = load_x(row, k);" % i if first }}
      {{ caller("x%d" % i) }}
    }
  }
  {% else %}
  for (var first = lane * 4u; live && first < {{ n }}; first += {{ 16 * lanes }}u) {
    {% for i in range(4) %}
    let x{{ i }} = load_x(row, min(first + {{ 4 * i * lanes }}u, ({{ n }} - 1u) / 4u * 4u));
    {% endfor %}
    {% for i in range(4) %}
    if (first + {{ 4 * i * lanes }}u < {{ n }}) {
      let k = first + {{ 4 * i * lanes }}u;
      {{ caller("x%d" % i) }}
    }
    {% endfor %}
  }
  {% endfor %}
{% endmacro %}
{% macro weights(x) %}vec4f({% for i in range(4) %}exp_below({{ x }}[{{ i }}], top), {% endfor %}){% endmacro %}
{% macro less(x, value) %}select(vec4f(), {{ x }} - {{ value }}, vec4u(0u, 1u, 2u, 3u) + k < vec4u({{ n }})){% endmacro %}
{% for combine in {"rms": ["plus"], "layer": ["plus", "plus"]}.get(kind, ["nan_max", "plus"]) %}
  {% set name = "fold%d" % loop.index0 %}
{{ declare_fold(name, along_row, "f32", combine) }}
fn across_row{{ loop.index0 }}(thread: u32, mine: vec4f) -> f32 {
  var total = {{ combine }}({{ combine }}(mine.x, mine.y), {{ combine }}(mine.z, mine.w));
{{ fold_in_place(name, along_row, ["total"]) }}
  return total;
}
{% endfor %}

fn body(group: u32, thread: u32) {
  let row = group * {{ threads // lanes }}u + thread / {{ lanes }}u;
  let lane = thread % {{ lanes }}u;
  let live = row < {{ rows }};
{% for i in range(held) %}
  var x{{ i }} = vec4f();
{% endfor %}
  var sum = vec4f();
{% if kind == "rms" %}
  {% call(x) each_vector(true) %}sum += {{ x }} * {{ x }};{% endcall %}
  let scale = inverseSqrt(across_row0(thread, sum) / f32({{ n }}) + {{ epsilon }});
  {% call(x) each_vector(false) %}store_y(row, k, {{ x }} * scale{{ " * load_gain(k)" if gain }});{% endcall %}
{% elif kind == "layer" %}
  // Summed as offsets from the first element, the mean of a constant row is exact.
  let pivot = load_x(min(row, {{ rows }} - 1u), 0u).x;
  {% call(x) each_vector(true) %}sum += {{ less(x, "pivot") }};{% endcall %}
  let mean = pivot + across_row0(thread, sum) / f32({{ n }});
  sum = vec4f();
  {% call(x) each_vector(false) %}
      let centred = {{ less(x, "mean") }};
      sum += centred * centred;
  {% endcall %}
  let scale = inverseSqrt(across_row1(thread, sum) / f32({{ n }}) + {{ epsilon }});
  {% call(x) each_vector(false) %}store_y(row, k, ({{ x }} - mean) * scale);{% endcall %}
{% else %}
  var peak = vec4f({{ lowest }});
  {% call(x) each_vector(true) %}peak = vec4f({% for i in range(4) %}nan_max(peak[{{ i }}], {{ x }}[{{ i }}]), {% endfor %});{% endcall %}
  let top = across_row0(thread, peak);
  {% call(x) each_vector(false) %}sum += {{ weights(x) }};{% endcall %}
  let total = across_row1(thread, sum);
  // With a maximum that is not finite, the whole row is NaN, or `masked` if it is all -inf.
  let bits = bitcast<u32>(top);
  let finite = (bits & 0x7f800000u) != 0x7f800000u;
  let otherwise = vec4f(select({{ nan }}, {{ masked }}, bits == 0xff800000u));
  {% if kind == "log_softmax" %}
  let shift = safe_log(total);
    {% call(x) each_vector(false) %}store_y(row, k, select(otherwise, {{ x }} - top - shift, finite));{% endcall %}
  {% else %}
  let scale = 1.0 / total;
    {% call(x) each_vector(false) %}store_y(row, k, select(otherwise, {{ weights(x) }} * scale, finite));{% endcall %}
  {% endif %}
{% endif %}
}
