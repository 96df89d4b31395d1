// Gaussian elimination with partial pivoting. A thread has one column of one matrix, so small
// matrices share a workgroup.

var<workgroup> rows: array<array<f32, {{ threads }}>, {{ largest }}>;

fn body(group: u32, thread: u32) {
  let slot = thread / {{ largest }}u;
  let column = thread % {{ largest }}u;
  let item = group * {{ threads // largest }}u + slot;
  let works = slot < {{ threads // largest }}u && item < {{ batch }} && column < {{ n }};
  let height = select(0u, {{ n }}, works);
  for (var i = 0u; i < height; i++) { rows[i][thread] = load_a(item, i, column); }

  for (var k = 0u; k < {{ n }}; k++) {
    let owner = thread - column + k;  // the thread that has column k
    workgroupBarrier();
    var best = k;
    var pivot = 0.0;
    for (var i = k; i < height; i++) {
      let candidate = rows[i][owner];
      if (magnitude_bits(candidate) > magnitude_bits(pivot)) { best = i; pivot = candidate; }
    }
    workgroupBarrier();
    let top = rows[best][thread];
    rows[best][thread] = rows[k][thread];
    rows[k][thread] = top;
    if (works && column == k) {
      store_factors(item, {{ n }}, k, f32(best));
      // A zero pivot has only zeros below it. Exact quotients make equal rows cancel exactly.
      if (!is_zero(pivot)) {
        for (var i = k + 1u; i < height; i++) { rows[i][thread] = divide(rows[i][thread], pivot); }
      }
    }
    workgroupBarrier();
    if (column > k) {
      for (var i = k + 1u; i < height; i++) { rows[i][thread] -= rows[i][owner] * top; }
    }
  }
  for (var i = 0u; i < height; i++) { store_factors(item, i, column, rows[i][thread]); }
}
