{# What the matmuls share: which tile a workgroup has, and the epilogue. #}

{# Sets the tile's `top` and `left`, its `batch`, its share of K from `start` to `end`, and the
   `layer` of the result, which differs from the batch if K is split. #}
{% macro tile_position(BM, BN) %}
  let left = group % {{ tiles_n }} * {{ BN }}u;
  let top = group / {{ tiles_n }} % {{ tiles_m }} * {{ BM }}u;
  let layer = group / {{ tiles_n }} / {{ tiles_m }};
  let batch = layer % {{ batches }};
  let start = layer / {{ batches }} * {{ chunk }};
  let end = min(start + {{ chunk }}, {{ K }});
{% endmacro %}

{# `store_sums` takes the sums for four columns of the result, from `column` of the weights on. With
   a gate it takes eight: the gate's, then those that they multiply. The steps of `gate` are WGSL
   expressions, each with the positions of its arguments; 0 is the gate itself. #}
{% macro declare_epilogue(gate) %}
  {% if gate %}
    {% for code, arguments in gate %}
fn gate_step{{ loop.index }}({% for _ in arguments %}{{ "abcdefgh"[loop.index0] }}: f32, {% endfor %}) -> f32 { return {{ code }}; }
    {% endfor %}
fn activate(v0: f32) -> f32 {
    {% for _, arguments in gate %}
  let v{{ loop.index }} = gate_step{{ loop.index }}({% for argument in arguments %}v{{ argument }}, {% endfor %});
    {% endfor %}
  return v{{ gate | length }};
}
fn store_sums(layer: u32, row: u32, column: u32, gate: vec4f, up: vec4f) {
  store_y(layer, row, column / 2u, vec4f(activate(gate.x), activate(gate.y), activate(gate.z), activate(gate.w)) * up);
}
  {% else %}
fn store_sums(layer: u32, row: u32, column: u32, sums: vec4f) { store_y(layer, row, column, sums); }
  {% endif %}
{% endmacro %}
