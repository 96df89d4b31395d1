// One thread scans one line.

fn combine(a: {{ type }}, b: {{ type }}) -> {{ type }} { return {{ combine }}; }

fn body(group: u32, thread: u32) {
  let line = group * {{ width }}u + thread;
  if (line >= {{ lines }}) { return; }
  let outer = line / {{ inner }};
  let inner = line % {{ inner }};
  var total: {{ type }} = {{ identity }};
  for (var i = 0u; i < {{ length }}; i++) {
    total = combine(total, load_x(outer, i, inner));
    store_out(outer, i, inner, total);
  }
}
