{# Causal depthwise convolution. A thread slides a window of four channels over `strip` tokens.
   Only the first strip reaches into the state, so its thread can also overwrite that. #}
{% set taps = reach // dilation + 1 %}

fn body(group: u32, thread: u32) {
  let item = group * {{ threads }}u + thread;
  let channel = item % {{ vectors }} * 4u;
  let first = item / {{ vectors }} * {{ strip }}u;
  if (first >= {{ S }}) { return; }
  {% for tap in range(taps) %}let w{{ tap }} = load_w({{ tap }}u, channel); {% endfor +%}
  {% for i in range(reach) %}var x{{ i }} = vec4f(); {% endfor +%}
  if (first > 0u) {
    {% for i in range(reach) %}x{{ i }} = load_x(first - {{ reach - i }}u, channel); {% endfor +%}
  } else if ({{ continues }} > 0u) {
    {% for i in range(reach) %}x{{ i }} = load_state({{ i }}u, channel); {% endfor +%}
  }
  let end = min(first + {{ strip }}u, {{ S }});
  for (var token = first; token < end; token++) {
    let x{{ reach }} = load_x(token, channel);
    store_y(token, channel, {% for tap in range(taps) %}{{ " + " if tap }}w{{ tap }} * x{{ tap * dilation }}{% endfor %});
    {% for i in range(reach) %}x{{ i }} = x{{ i + 1 }}; {% endfor +%}
  }
  if (first > 0u) { return; }
  let last = max(end, {{ S }});
  if (end < last) {
    {% for i in range(reach) %}x{{ i }} = load_x(last - {{ reach - i }}u, channel); {% endfor +%}
  }
  {% for i in range(reach) %}store_next({{ i }}u, channel, x{{ i }}); {% endfor +%}
}
