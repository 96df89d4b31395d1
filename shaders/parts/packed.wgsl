{# A subgroup matrix's operand, 16 bytes at a time, from the loads of four floats `NAME_4`. #}
{% macro at(coordinate) %}{% for dim in range(rank) %}{{ coordinate if dim == axis else "i%d" % dim }}, {% endfor %}{% endmacro %}
{% set i = "i%d" % axis %}
struct Fetched_{{ name }} { low: Fetched_{{ name }}_4{{ ", high: Fetched_%s_4, has_high: bool" % name if half }} }
fn fetch_{{ name }}({% for dim in range(rank) %}i{{ dim }}: u32, {% endfor %}) -> Fetched_{{ name }} {
  let low = fetch_{{ name }}_4({{ at(i) }});
{% if half %}
  let has_high = {{ "%s + 4u < %s" % (i, extent) if extent else "true" }};
  return Fetched_{{ name }}(low, fetch_{{ name }}_4({{ at("select(%s, %s + 4u, has_high)" % (i, i)) }}), has_high);
{% else %}
  return Fetched_{{ name }}(low);
{% endif %}
}
fn finish_{{ name }}(fetched: Fetched_{{ name }}) -> vec4u {
  let low = finish_{{ name }}_4(fetched.low);
{% if half %}
  let high = select(vec4f(), finish_{{ name }}_4(fetched.high), fetched.has_high);
  {% for lane in range(4) if rounds %}watch_range(low[{{ lane }}]); watch_range(high[{{ lane }}]); {% endfor +%}
  return pack_halves(low, high);
{% else %}
  return bitcast<vec4u>(low);
{% endif %}
}
