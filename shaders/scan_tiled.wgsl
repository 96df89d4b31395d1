// One workgroup scans one chunk of a line, a tile at a time.

var<workgroup> partial: array<{{ type }}, {{ width }}>;

fn combine(a: {{ type }}, b: {{ type }}) -> {{ type }} { return {{ combine }}; }

// Leaves the inclusive scan of the threads' values in `partial`.
fn scan_threads(thread: u32, own: {{ type }}) {
  var total = own;
{% for level in range(width.bit_length() - 1) %}
  workgroupBarrier();
  partial[thread] = total;
  workgroupBarrier();
  if (thread >= {{ 2 ** level }}u) { total = combine(partial[thread - {{ 2 ** level }}u], total); }
{% endfor %}
  workgroupBarrier();
  partial[thread] = total;
  workgroupBarrier();
}

fn body(group: u32, thread: u32) {
  let line = group / {{ chunks }};
  let chunk = group % {{ chunks }};
  let outer = line / {{ inner }};
  let inner = line % {{ inner }};
  let end = min((chunk + 1u) * {{ span }}, {{ length }});
  let nothing: {{ type }} = {{ identity }};
  var carry = nothing;
{% if stage == "resume" %}
  if (thread < chunk) { carry = load_totals(line, thread); }
  scan_threads(thread, carry);
  carry = partial[{{ width - 1 }}u];
{% endif %}

  for (var tile = chunk * {{ span }}; tile < end; tile += {{ width * items }}u) {
    let first = tile + thread * {{ items }}u;
    var own = nothing;
{% for i in range(items) %}
    if (end > first + {{ i }}u) { own = combine(own, load_x(outer, first + {{ i }}u, inner)); }
    let upto{{ i }} = own;
{% endfor %}
{% if stage == "totals" %}
    carry = combine(carry, own);
{% else %}
    scan_threads(thread, own);
    var before = carry;
    if (thread > 0u) { before = combine(carry, partial[thread - 1u]); }
    carry = combine(carry, partial[{{ width - 1 }}u]);
{% for i in range(items) %}
    if (end > first + {{ i }}u) {
      store_out(outer, first + {{ i }}u, inner, combine(before, upto{{ i }}));
    }
{% endfor %}
{% endif %}
  }
{% if stage == "totals" %}

  scan_threads(thread, carry);
  if (thread == 0u) { store_totals(line, chunk, partial[{{ width - 1 }}u]); }
{% endif %}
}
