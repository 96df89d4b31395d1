{# Causal depthwise convolution. A thread slides a window of four channels over `strip` tokens.
   Only the first strip reaches into the state, so its thread can also overwrite that. #}
{% from "parts/sequences.wgsl" import locate with context %}
{% set taps = reach // dilation + 1 %}

fn body(group: u32, thread: u32) {
  let item = group * {{ threads }}u + thread;
  let channel = item % {{ vectors }} * 4u;
  let first = item / {{ vectors }} / {{ sequences }} * {{ strip }}u;
  if (first >= {{ S }}) { return; }
  let sequence = item / {{ vectors }} % {{ sequences }};
{{ locate("sequence") }}
  {% for tap in range(taps) %}let w{{ tap }} = load_w({{ tap }}u, channel); {% endfor +%}
  {% for i in range(reach) %}var x{{ i }} = vec4f(); {% endfor +%}
  if (first > 0u) {
    {% for i in range(reach) %}x{{ i }} = load_x(base + first - {{ reach - i }}u, channel); {% endfor +%}
  } else if (continues) {
    {% for i in range(reach) %}x{{ i }} = load_state(slot * {{ reach }}u + {{ i }}u, channel); {% endfor +%}
  }
  let end = min(first + {{ strip }}u, {{ S }});
  for (var token = first; token < end; token++) {
    let x{{ reach }} = load_x(base + token, channel);
    store_y(base + token, channel, {% for tap in range(taps) %}{{ " + " if tap }}w{{ tap }} * x{{ tap * dilation }}{% endfor %});
    {% for i in range(reach) %}x{{ i }} = x{{ i + 1 }}; {% endfor +%}
  }
  if (first > 0u) { return; }
  let last = max(end, {{ S }});
  if (end < last) {
    {% for i in range(reach) %}x{{ i }} = load_x(base + last - {{ reach - i }}u, channel); {% endfor +%}
  }
  {% for i in range(reach) %}store_next(slot * {{ reach }}u + {{ i }}u, channel, x{{ i }}); {% endfor +%}
}
