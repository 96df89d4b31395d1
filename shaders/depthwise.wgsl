{# Depthwise convolution. A thread has four channels of `strip` neighbours along a row of the result.
   For each line of taps it loads the `places` of the input that those need, each once. #}
{% from "parts/tiles.wgsl" import multiply_add %}

fn body(group: u32, thread: u32) {
  let item = group * {{ threads }}u + thread;
  let channel = item % {{ vectors }} * 4u;
  let first = item / {{ vectors }} % {{ strips }} * {{ strip }}u;
  let row = item / {{ vectors }} / {{ strips }};
  if (row >= {{ rows }}) { return; }
  {% for i in range(strip) %}var sum{{ i }} = vec4f(); {% endfor +%}
  {{ "for (var next = 0u; next < %du; next++) {" % lines if unrolled < lines else "{ let next = 0u;" }}
{% for line in range(unrolled) %}
    {
      let line = next + {{ line }}u;
  {% for place in places %}
      let x{{ place }} = load_x(row, line, min(first * {{ stride }}u + {{ place }}u, {{ input_width }} - 1u), channel);
  {% endfor %}
  {% for tap in range(taps) %}
      let w{{ tap }} = load_w(line, {{ tap }}u, channel);
    {% for i in range(strip) %}
{{ multiply_add(["sum%d" % i], "w%d" % tap, ["x%d" % (i * stride + tap * dilation)]) }}
    {% endfor %}
  {% endfor %}
    }
{% endfor %}
  }
{% for i in range(strip) %}
  {{ "if (first + %du < %s)" % (i, width) if i }} { store_y(row, first + {{ i }}u, channel, sum{{ i }}); }
{% endfor %}
}
