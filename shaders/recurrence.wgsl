{# One step of a recurrent layer, for `units` hidden units of `rows` sequences in one direction.
   A thread sums a unit's four gates over a slice of the hidden state. Then one thread for every
   four units applies the cell. With no `cell`, this only starts the workgroups' counters. #}
{% from "parts/fold.wgsl" import declare_fold, run_folds %}
{% if not cell %}
fn body(group: u32, thread: u32) {
  if (group * {{ threads }}u + thread < {{ count }}) { store_step(group * {{ threads }}u + thread, 0); }
}
{% else %}
{{ declare_fold("gates", along_k, "vec4f", "plus4", rows) }}

// Both loads are made, as a branch would keep them from overlapping with the others.
fn before(step: u32, row: u32, part: u32, direction: u32, unit: u32) -> vec4f {
  let time = select(max(step, 1u) - 1u, {{ S }} - max(step, 1u), direction == 1u);
  return select(load_state(time, row, part, direction, unit), load_first(row, part, direction, unit), step == 0u);
}

// From a unit's gates by the input and by the state, its next hidden state and cell.
fn advance(input: vec4f, recurrent: vec4f, state: f32) -> vec2f {
  let gates = input + recurrent;
  {% if cell == "lstm" %}
  let kept = sigmoid(gates.y) * state + sigmoid(gates.x) * safe_tanh(gates.z);
  return vec2f(sigmoid(gates.w) * safe_tanh(kept), kept);
  {% elif cell == "gru" %}
  let candidate = safe_tanh(input.z + sigmoid(gates.x) * (recurrent.z + input.w));
  return vec2f(candidate + sigmoid(gates.y) * (state - candidate));
  {% else %}
  return vec2f({{ "relu" if cell == "rnn_relu" else "safe_tanh" }}(gates.x));
  {% endif %}
}

fn body(group: u32, thread: u32) {
  let step = u32(load_counter(group));
  let left = group % ({{ H }} / {{ units }}u) * {{ units }}u;
  let direction = group / ({{ H }} / {{ units }}u) % {{ directions }};
  let top = group / ({{ H }} / {{ units }}u) / {{ directions }} * {{ rows }}u;
  let time = select(step, {{ S }} - 1u - step, direction == 1u);

  let own = thread / {{ units // 4 }}u % {{ rows }}u;
  let row = min(top + own, {{ B }} - 1u);
  let quad = thread % {{ units // 4 }}u * 4u;
  let finishes = thread < {{ rows * units // 4 }}u && top + own < {{ B }};
  var state = vec4f();
  var inputs = mat4x4f();
  if (finishes) {
    state = before(step, row, {{ "1u" if cell == "lstm" else "0u" }}, direction, left + quad);
    inputs = mat4x4f({% for u in range(4) %}load_gates(time, row, direction, 4u * (left + quad + {{ u }}u)), {% endfor %});
  }

  {% for r in range(rows) %}var sum{{ r }} = vec4f(); {% endfor +%}
  for (var first = thread / {{ units }}u * 4u; first < {{ H }}; first += {{ 8 * slices }}u) {
  {% for k in (0, 4 * slices) %}
    {
      let k = min(first + {{ k }}u, {{ H }} - 4u);
      let w = mat4x4f({% for e in range(4) %}load_w(direction, k + {{ e }}u, 4u * (left + thread % {{ units }}u)), {% endfor %});
    {% for r in range(rows) %}
      sum{{ r }} += select(vec4f(), w * before(step, min(top + {{ r }}u, {{ B }} - 1u), 0u, direction, k), first + {{ k }}u < {{ H }});
    {% endfor %}
    }
  {% endfor %}
  }
  storageBarrier();  // every thread has read the counter
{{ run_folds([("gates", along_k, numbered("sum%d", rows))]) }}
  if (finishes) {
    let next = transpose(mat4x2f({% for u in range(4) %}advance(inputs[{{ u }}], gates_total(own, quad + {{ u }}u), state[{{ u }}]), {% endfor %}));
  {% for part in range(2 if cell == "lstm" else 1) %}
    store_y(time, row, {{ part }}u, direction, left + quad, next[{{ part }}]);
  {% endfor %}
  }
  if (thread == 0u) { store_step(group, i32(step) + 1); }
}
{% endif %}
