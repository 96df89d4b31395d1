{# One or more copies, each by a range of the workgroups. #}
fn body(group: u32, thread: u32) {
{% for width in widths %}
  {% set j = loop.index0 %}
  let i{{ j }} = (group{{ " - " ~ sizes["first%d" % j] if j }}) * 256u + thread;
  if ({{ "group >= %s && " % sizes["first%d" % j] if j }}i{{ j }} < {{ sizes["threads%d" % j] }}) {
    store_y{{ j }}(i{{ j }} * {{ width }}u, load_x{{ j }}(i{{ j }} * {{ width }}u));
  }
{% endfor %}
}
