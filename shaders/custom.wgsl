{# A registered kernel. It comes first, so that a compiler's message has its line numbers. #}
{{ source }}
{% macro measures(name, port) %}
fn numel_{{ name }}() -> u32 { return {{ sizes["count_" ~ port] }}; }
fn size_{{ name }}(dim: i32) -> u32 {
  {% for dim in range(ranks[port]) %}
  if (dim == {{ dim }} || dim == {{ dim - ranks[port] }}) { return {{ sizes["size_%s_%d" % (port, dim)] }}; }
  {% endfor %}
  return 1u;
}
{% endmacro %}
{{ measures("result", "out") }}
{% for name, kind, ports in parameters %}
  {% if kind == "tensor" %}
fn load_{{ name }}(i: u32) -> {{ types[ports[0]] }} { return load_{{ ports[0] }}(i); }
{{ measures(name, ports[0]) }}
  {% elif kind == "number" %}
fn load_{{ name }}() -> {{ types[ports[0]] }} { return load_{{ ports[0] }}(0u); }
  {% else %}
    {% set type = types[ports[0]] if ports else "f32" %}
fn numel_{{ name }}() -> u32 { return {{ ports | length }}u; }
fn load_{{ name }}(i: u32) -> {{ type }} {
    {% for port in ports %}
  if (i == {{ loop.index0 }}u) { return load_{{ port }}(0u); }
    {% endfor %}
  return {{ type }}();
}
  {% endif %}
{% endfor %}

fn body(group: u32, thread: u32) {
  let index = group * {{ threads }}u + thread;
  if (index < numel_result()) { store_out(index, {{ entry }}(index)); }
}
