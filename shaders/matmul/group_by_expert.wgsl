{# Fills `slots` for `parts/experts.wgsl` by a counting sort, in one workgroup. An expert's last
   tile is filled up with one of its pairs, whose results are then stored again, unchanged. #}
{% set count = experts.count %}
var<workgroup> counts: array<atomic<u32>, {{ count }}>;
var<workgroup> members: array<atomic<u32>, {{ count }}>;
var<workgroup> first_tiles: array<u32, {{ count + 1 }}>;

fn expert_of(pair: u32) -> u32 { return min(u32(load_ids(pair)), {{ count - 1 }}u); }

fn body(group: u32, thread: u32) {
  for (var expert = thread; expert < {{ count }}u; expert += 256u) { atomicStore(&counts[expert], 0u); }
  workgroupBarrier();
  for (var pair = thread; pair < {{ pairs }}; pair += 256u) {
    atomicAdd(&counts[expert_of(pair)], 1u);
    atomicStore(&members[expert_of(pair)], pair);
  }
  workgroupBarrier();
  if (thread == 0u) {
    var total = 0u;
    for (var expert = 0u; expert < {{ count }}u; expert++) {
      first_tiles[expert] = total;
      total += (atomicExchange(&counts[expert], 0u) + {{ height - 1 }}u) / {{ height }}u;
    }
    first_tiles[{{ count }}] = total;
  }
  workgroupBarrier();
  for (var pair = thread; pair < {{ pairs }}; pair += 256u) {
    let expert = expert_of(pair);
    let place = atomicAdd(&counts[expert], 1u);
    let tile = first_tiles[expert] + place / {{ height }}u;
    store_slots(tile, place % {{ height }}u, i32(pair));
    if (place % {{ height }}u == 0u) { store_slots(tile, {{ height }}u, i32(expert)); }
  }
  workgroupBarrier();
  for (var expert = thread; expert < {{ count }}u; expert += 256u) {
    let member = i32(atomicLoad(&members[expert]));
    for (var place = atomicLoad(&counts[expert]); place % {{ height }}u != 0u; place++) {
      store_slots(first_tiles[expert + 1u] - 1u, place % {{ height }}u, member);
    }
  }
  for (var cell = first_tiles[{{ count }}] * {{ height + 1 }}u + thread; cell < {{ tiles }} * {{ height + 1 }}u; cell += 256u) {
    let place = cell % {{ height + 1 }}u;
    store_slots(cell / {{ height + 1 }}u, place, select(0, -1, place == {{ height }}u));
  }
}
