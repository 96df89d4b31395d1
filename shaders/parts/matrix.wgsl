{# Subgroup matrices, in Dawn's dialect. No other template names them.
   `unit` is the device's `MatrixShape`. A template keeps its matrices in `tile`, an array of vec4u
   in workgroup memory; offsets and pitches count those vectors.
   Offsets need ranges that Dawn can find, as it does from % but not from &. Otherwise its bounds
   check makes the pitch a variable, and NVIDIA's driver then loads the elements one by one. #}

{% macro declare_matrices() %}
diagnostic(off, chromium.subgroup_matrix_uniformity);  // offsets differ between subgroups
alias Left = subgroup_matrix_left<{{ unit.operand }}, {{ unit.K }}, {{ unit.M }}>;
alias Right = subgroup_matrix_right<{{ unit.operand }}, {{ unit.N }}, {{ unit.K }}>;
alias Sums = subgroup_matrix_result<f32, {{ unit.N }}, {{ unit.M }}>;
{% endmacro %}

{# `kind` is one of the three aliases. With `transposed`, the columns lie a pitch apart. #}
{% macro load_matrix(kind, offset, pitch, transposed=false) -%}
  subgroupMatrixLoad<{{ kind }}, {{ "col_major" if transposed else "row_major" }}>(&tile, {{ offset }}, {{ pitch }}u)
{%- endmacro %}

{% macro store_matrix(sums, offset, pitch) -%}
  subgroupMatrixStore<row_major>(&tile, {{ offset }}, {{ sums }}, {{ pitch }}u);
{%- endmacro %}

{% macro multiply_add_matrices(sums, left, right) -%}
  {{ sums }} = subgroupMatrixMultiplyAccumulate({{ left }}, {{ right }}, {{ sums }});
{%- endmacro %}
