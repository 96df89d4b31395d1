{# One or more jobs, each by a range of the workgroups: copies, and the `HeadNorm`s in `norms`. #}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place %}
{% for j, norm in norms.items() %}
{{ declare_fold("squares%d" % j, norm.along_row, "f32", "plus") }}
{% endfor %}
fn body(group: u32, thread: u32) {
{% for width in widths %}
  {% set j = loop.index0 %}
  {% set first = sizes["first%d" % j] if j %}
  let i{{ j }} = (group{{ " - " ~ first if j }}) * 256u + thread;
  {% if j in norms %}
    {% set rows, n, lanes = sizes["rows%d" % j], sizes["n%d" % j], norms[j].along_row.count %}
  if ({{ "group >= %s && " % first if j }}(group{{ " - " ~ first if j }}) * 256u < {{ sizes["threads%d" % j] }}) {
    let row = i{{ j }} / {{ lanes }}u;
    let start = 4u * (thread % {{ lanes }}u);
    let is_inside = row < {{ rows }} && start < {{ n }};
    // The first vectors are asked for together, so that their latencies overlap.
    let place = select(vec2u(), vec2u(row, start), is_inside);
    let first_x = load_x{{ j }}(place.x, place.y);
    let first_values = load_values{{ j }}(place.x, place.y);
    var squares = select(0.0, dot(first_x, first_x), is_inside);
    {% if norms[j].repeats %}
    for (var k = start + {{ 4 * lanes }}u; is_inside && k < {{ n }}; k += {{ 4 * lanes }}u) {
      let x = load_x{{ j }}(row, k);
      squares += dot(x, x);
    }
    {% endif %}
{{ fold_in_place("squares%d" % j, norms[j].along_row, ["squares"]) }}
    let scale = inverseSqrt(squares / f32({{ n }}) + {{ floats["epsilon%d" % j] }});
    if (is_inside) { store_y{{ j }}(row, start, first_values * scale); }
    {% if norms[j].repeats %}
    for (var k = start + {{ 4 * lanes }}u; is_inside && k < {{ n }}; k += {{ 4 * lanes }}u) {
      store_y{{ j }}(row, k, load_values{{ j }}(row, k) * scale);
    }
    {% endif %}
  }
  {% else %}
  if ({{ "group >= %s && " % first if j }}i{{ j }} < {{ sizes["threads%d" % j] }}) {
    store_y{{ j }}(i{{ j }} * {{ width }}u, load_x{{ j }}(i{{ j }} * {{ width }}u));
  }
  {% endif %}
{% endfor %}
}
