{# Folds x[rows, n] along n. A workgroup is `across` rows or row vectors by `along` shares of n,
   and takes one of `splits` chunks of n. Loads are vectors along the axis `vector`. #}
{% from "parts/fold.wgsl" import declare_fold, fold_in_place %}
{% set lanes = range(4) %}
{% if beats %}
struct Item { value: {{ T }}, index: u32 }
fn beats(a: {{ T }}, b: {{ T }}) -> bool { return {{ beats }}; }
fn fold(a: Item, b: Item) -> Item {
  let wins = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.index < a.index));
  return Item(select(a.value, b.value, wins), select(a.index, b.index, wins));
}
{% else %}
alias Item = {{ T }};
fn fold(a: Item, b: Item) -> Item { return {{ step }}; }
{% endif %}
{% macro item(value, index) %}{{ "Item(%s, %s)" % (value, index) if beats else value }}{% endmacro %}
{% macro gather(k) %}
  {
    let k = {{ k }};
    let x = load_x(row, k);
  {% if merges and beats %}
    let at = load_at(row, k);
  {% endif %}
  {% for lane in lanes %}
    {% set index = "u32(at[%d])" % lane if merges else "k + %du" % (lane * vector) %}
    {{ "if (k + %du < end)" % lane if vector and lane and ragged }} { total{{ lane }} = fold(total{{ lane }}, {{ item("x[%d]" % lane, index) }}); }
  {% endfor %}
  }
{% endmacro %}
{% set kept = [0] if vector else lanes %}
{{ declare_fold("shares", along_n, "Item", "fold", kept | length, [".value", ".index"] if beats else [""]) if along > 1 }}

fn body(group: u32, thread: u32) {
  let share = {{ "thread %% %du" % along if vector else "thread / %du" % across }};
  let place = {{ "thread / %du" % along if vector else "thread %% %du" % across }};
  let split = group % {{ splits }};
  let row = (group / {{ splits }} * {{ across }}u + place) * {{ kept | length }}u;
  let end = min({{ n }}, (split + 1u) * {{ chunk }});
{% for lane in lanes %}
  var total{{ lane }} = {{ item(identity, "0xffffffffu") }};
{% endfor %}
  if (row < {{ rows }}) {
{% if unrolled %}
  {% for k in range(unrolled) %}{{ gather("%du" % k) }}{% endfor %}
{% else %}
  {% set width = 4 if vector else 1 %}
  {% set stride = along * width %}
    var next = split * {{ chunk }} + share * {{ width }}u;
  {% if long %}
    // Loads overlap only within an iteration.
    for (; next + {{ 3 * stride }}u < end; next += {{ 4 * stride }}u) {
    {% for i in range(4) %}{{ gather("next + %du" % (i * stride)) }}{% endfor %}
    }
  {% endif %}
    for (; next < end; next += {{ stride }}u) {{ gather("next") }}
{% endif %}
  }
{% if vector %}
  total0 = fold(fold(total0, total1), fold(total2, total3));
{% endif %}
{{ fold_in_place("shares", along_n, numbered("total%d", kept | length), "share == 0u") if along > 1 }}
  if (share == 0u && row < {{ rows }}) {
{% macro result(form, type) %}
  {% if vector %}{{ form % 0 }}{% else %}{{ type }}({% for lane in lanes %}{{ form % lane }}, {% endfor %}){% endif %}
{% endmacro %}
{% if not partial %}
    store_y(row, {{ result("i32(total%d.index)", "vec4i") if beats else result("total%d", V) }});
{% else %}
    store_y(row, split, {{ result("total%d.value" if beats else "total%d", V) }});
  {% if beats %}
    store_at(row, split, {{ result("i32(total%d.index)", "vec4i") }});
  {% endif %}
{% endif %}
  }
}
