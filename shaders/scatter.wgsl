// One thread writes one value, unless a coordinate of it is negative.

fn body(group: u32, thread: u32) {
  let item = group * {{ width }}u + thread;
  if (item >= {{ total }}) { return; }
{% for dim in range(rank) %}
  let at{{ dim }} = load_at{{ dim }}(item);
  if (0 > at{{ dim }}) { return; }
{% endfor %}
  store_out({% for dim in range(rank) %}u32(at{{ dim }}), {% endfor %}load_values(item));
}
