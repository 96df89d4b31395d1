// One pass merges each family of `ways` sorted runs. A thread moves one element to its rank: the
// number of elements in the family that are lower, or equal and earlier.

fn less(a: {{ type }}, b: {{ type }}) -> bool { return {{ less }}; }

fn precedes(other: {{ type }}, own: {{ type }}, earlier: bool) -> bool {
  return select(less(other, own), !less(own, other), earlier);
}

// How many elements of a run were kept.
fn kept(run: u32) -> u32 {
  return select(0u, min({{ slots }}, {{ length }} - run * {{ run }}), {{ runs }} > run);
}

fn body(group: u32, thread: u32) {
  let item = group * {{ width }}u + thread;
  if (item >= {{ total }}) { return; }
  let slot = item % {{ slots }};
  let run = item / {{ slots }} % {{ runs }};
  let row = item / {{ slots }} / {{ runs }};
  if (slot >= kept(run)) { return; }
  let eldest = run - run % {{ ways }}u;
  let key = load_keys(row, run * {{ run }} + slot);

{% if first %}
  let origin = i32(run);
  var rank = 0u;
  for (var other = eldest; other < min(eldest + {{ ways }}u, {{ length }}); other++) {
    rank += u32(precedes(load_keys(row, other), key, run > other));
  }
{% else %}
  let origin = load_origins(row, run * {{ run }} + slot);
  // The other runs are bisected side by side, so that their loads overlap.
{% for i in range(1, ways) %}
  let other{{ i }} = eldest + (run + {{ i }}u) % {{ ways }}u;
  let size{{ i }} = kept(other{{ i }});
  var count{{ i }} = 0u;
{% endfor %}
  for (var step = 1u << firstLeadingBit({{ slots }}); step > 0u; step /= 2u) {
{% for i in range(1, ways) %}
    {
      let next = count{{ i }} + step;
      let exists = size{{ i }} >= next;
      let probe = load_keys(row, select(0u, other{{ i }} * {{ run }} + next - 1u, exists));
      count{{ i }} = select(count{{ i }}, next, exists & precedes(probe, key, run > other{{ i }}));
    }
{% endfor %}
  }
  let rank = slot{% for i in range(1, ways) %} + count{{ i }}{% endfor %};
{% endif %}

  if (rank >= {{ keep }}) { return; }
{% if last %}
  store_out(row, rank, origin);
{% else %}
  store_merged_keys(row, eldest * {{ run }} + rank, key);
  store_merged_origins(row, eldest * {{ run }} + rank, origin);
{% endif %}
}
