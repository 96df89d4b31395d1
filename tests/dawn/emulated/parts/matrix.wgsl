{# The macros of shaders/parts/matrix.wgsl in plain WGSL, for shapes that the adapter lacks.
   A thread has whole rows of a matrix, and reads the right operand from memory. #}
{% set lanes = unit.subgroup_sizes[0] %}
{% set rows = [unit.M // lanes, 1] | max %}

{% macro declare_matrices() %}
alias Left = array<array<f32, {{ unit.K }}>, {{ rows }}>;
struct Right { offset: u32, pitch: u32, transposed: bool }
alias Sums = array<array<f32, {{ unit.N }}>, {{ rows }}>;

fn element(line: u32, i: u32, per: u32) -> f32 {
  if (per == 4u) { return bitcast<f32>(tile[line + i / 4u][i % 4u]); }
  return unpack2x16float(tile[line + i / 8u][i / 2u % 4u])[i % 2u];
}
fn own_row(thread: u32, r: u32) -> u32 { return (thread * {{ rows }}u + r) % {{ unit.M }}u; }
  {% for kind, width, per in (("Left", unit.K, unit.per_vector), ("Sums", unit.N, 4)) %}
fn load_{{ kind }}(thread: u32, offset: u32, pitch: u32, transposed: bool) -> {{ kind }} {
  var matrix = {{ kind }}();
  for (var i = 0u; i < {{ rows * width }}u; i++) {
    matrix[i / {{ width }}u][i % {{ width }}u] = element(offset + own_row(thread, i / {{ width }}u) * pitch, i % {{ width }}u, {{ per }}u);
  }
  return matrix;
}
  {% endfor %}
fn load_Right(thread: u32, offset: u32, pitch: u32, transposed: bool) -> Right { return Right(offset, pitch, transposed); }
fn store_Sums(thread: u32, offset: u32, pitch: u32, sums: Sums) {
  for (var i = 0u; i < {{ rows * unit.N }}u; i += 4u) {
    let row = sums[i / {{ unit.N }}u];
    let n = i % {{ unit.N }}u;
    tile[offset + own_row(thread, i / {{ unit.N }}u) * pitch + n / 4u] = bitcast<vec4u>(vec4f(row[n], row[n + 1u], row[n + 2u], row[n + 3u]));
  }
}
fn multiplied(left: Left, right: Right, sums: Sums) -> Sums {
  var result = sums;
  for (var i = 0u; i < {{ unit.N * unit.K }}u; i++) {
    let n = i / {{ unit.K }}u;
    let k = i % {{ unit.K }}u;
    let b = element(right.offset + select(k, n, right.transposed) * right.pitch, select(n, k, right.transposed), {{ unit.per_vector }}u);
    {% for r in range(rows) %}result[{{ r }}][n] += left[{{ r }}][k] * b; {% endfor +%}
  }
  return result;
}
{% endmacro %}

{% macro load_matrix(kind, offset, pitch, transposed=false) -%}
  load_{{ kind }}(thread, {{ offset }}, {{ pitch }}u, {{ "true" if transposed else "false" }})
{%- endmacro %}
{% macro store_matrix(sums, offset, pitch) %}store_Sums(thread, {{ offset }}, {{ pitch }}u, {{ sums }});{% endmacro %}
{% macro multiply_add_matrices(sums, left, right) %}{{ sums }} = multiplied({{ left }}, {{ right }}, {{ sums }});{% endmacro %}
