// One thread bisects its row for one value.

fn precedes(a: {{ type }}, b: {{ type }}) -> bool { return {{ precedes }}; }

fn body(group: u32, thread: u32) {
  let item = group * {{ width }}u + thread;
  if (item >= {{ total }}) { return; }
  let row = item / {{ count }};
  let column = item % {{ count }};
  let value = load_values(row, column);
  var low = 0u;
  var high = {{ length }};
  while (high > low) {
    let middle = (low + high) / 2u;
    if (precedes(load_rows(row, middle), value)) { low = middle + 1u; } else { high = middle; }
  }
  store_out(row, column, i32(low));
}
