{# Softmax and norms over each row of x[rows, n], by `lanes` threads a row. With `held`, each
   thread keeps that many vectors in registers and the row is read once; else it is read again. #}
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
{% set stages = {"rms": ["add"], "layer": ["add", "add"]}.get(kind, ["nan_max", "add"]) %}
fn add(a: f32, b: f32) -> f32 { return a + b; }

{% for fold in stages %}
  {% set stage = loop.index0 %}
  {% set first = [lanes, 16] | min %}
var<workgroup> shares{{ stage }}: array<array<array<f32, {{ first }}>, {{ lanes // first }}>, {{ threads // lanes }}>;
fn across_row{{ stage }}(thread: u32, mine: vec4f) -> f32 {
  var total = {{ fold }}({{ fold }}(mine.x, mine.y), {{ fold }}(mine.z, mine.w));
  {% if lanes > 1 %}
  let row = thread / {{ lanes }}u;
  let lane = thread % {{ lanes }}u;
  shares{{ stage }}[row][lane / {{ first }}u][lane % {{ first }}u] = total;
  workgroupBarrier();
    {% if lanes > first %}
  if (lane < {{ first }}u) {
      {% for i in range(1, lanes // first) %}
    total = {{ fold }}(total, shares{{ stage }}[row][{{ i }}][lane]);
      {% endfor %}
    shares{{ stage }}[row][0][lane] = total;
  }
  workgroupBarrier();
    {% endif %}
  total = shares{{ stage }}[row][0][0];
    {% for i in range(1, first) %}
  total = {{ fold }}(total, shares{{ stage }}[row][0][{{ i }}]);
    {% endfor %}
  {% endif %}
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
  {% call(x) each_vector(false) %}store_y(row, k, {{ x }} * scale);{% endcall %}
{% elif kind == "layer" %}
  {% call(x) each_vector(true) %}sum += {{ x }};{% endcall %}
  let mean = across_row0(thread, sum) / f32({{ n }});
  sum = vec4f();
  {% call(x) each_vector(false) %}
      let centred = select(vec4f(), {{ x }} - mean, vec4u(0u, 1u, 2u, 3u) + k < vec4u({{ n }}));
      sum += centred * centred;
  {% endcall %}
  let scale = inverseSqrt(across_row1(thread, sum) / f32({{ n }}) + {{ epsilon }});
  {% call(x) each_vector(false) %}store_y(row, k, ({{ x }} - mean) * scale);{% endcall %}
{% else %}
  var peak = vec4f({{ lowest }});
  {% call(x) each_vector(true) %}peak = vec4f({% for i in range(4) %}nan_max(peak[{{ i }}], {{ x }}[{{ i }}]), {% endfor %});{% endcall %}
  let top = across_row0(thread, peak);
  {% call(x) each_vector(false) %}sum += exp({{ x }} - top);{% endcall %}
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
    {% call(x) each_vector(false) %}store_y(row, k, select(otherwise, exp({{ x }} - top) * scale, finite));{% endcall %}
  {% endif %}
{% endif %}
}
