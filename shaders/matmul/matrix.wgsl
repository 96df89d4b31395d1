{# y[batch, M, N] = a[batch, M, K] @ b[batch, K, N] on subgroup matrices, a BM x BN tile for each
   workgroup. Both operands pass through workgroup memory, BK of K at a time, while the next step is
   being fetched. With `quantized`, b is rows of codes [N, K], which are decoded on the way.
   A matrix's elements cannot be addressed, so the sums leave through workgroup memory too.
   Sizes below count vectors of 16 bytes. A spare one in each row avoids bank conflicts. #}
{% from "parts/experts.wgsl" import declare_tile_decoder, enter_tile, source_row, target with context %}
{% from "parts/matmul.wgsl" import tile_position, declare_epilogue with context %}
{% from "parts/matrix.wgsl" import declare_matrices, load_matrix, store_matrix, multiply_add_matrices with context %}
{% from "parts/quantized.wgsl" import levels, scaled_halves with context %}
{% from "parts/tiles.wgsl" import each_vector, registers, repeat %}
{% set per, d, bits = unit.per_vector, decoder if quantized, decoder.bits if quantized %}
{% set depth, width = BK // per, BN // per %}
{% set a_pitch, b_pitch = depth + 1, (depth if quantized else width) + 1 %}
{% set b_start = BM * a_pitch %}
{% set b_rows, b_width = (BN, BK * bits // 128) if quantized else (BK, width) %}
{% set rows, columns = range(grid.rows), range(grid.columns) %}
{% set working = "if (subgroup < %du)" % grid.subgroups if has_idle else "" %}
{{ declare_matrices() }}
var<workgroup> tile: array<vec4u, {{ vectors }}>;
{{ declare_epilogue(gate) }}
{{ declare_tile_decoder(d, by_words=False) if quantized }}

{% set own_row = "min(top + tile_row, last_row)" %}
{# Rows and columns past the edge repeat the last ones. Past the end of K, the stash puts zeros. #}
{% macro within(k, step) %}{{ "min(%s, (end - 1u) / %du * %du)" % (k, step, step) if ragged else k }}{% endmacro %}
{# The branch keeps the loads ahead of the products. Nothing fetched outlives a step, as the driver
   would keep two copies of it. #}
{% macro fetch_if(condition) %}
{{ registers("next_a", "Fetched_a", BM, depth, threads) }}
{{ registers("next_b", "vec4u" if quantized else "Fetched_b", b_rows, b_width, threads) }}
{{ registers("next_scale", "Fetched_scales", b_rows, b_width, threads) if quantized }}
  if ({{ condition }}) {
  {% call(i) each_vector(BM, depth, threads) %}
      next_a{{ i }} = fetch_a({{ source_row(own_row) if quantized else "batch, " ~ own_row }}, {{ within("k + tile_column * %du" % per, per) }});
  {% endcall %}
  {% call(i) each_vector(b_rows, b_width, threads) %}
    {% if quantized %}
      let row = min(left + tile_row, {{ N }} - 1u);
      let at = {{ within("k + tile_column * %du" % (128 // bits), 128 // bits) }};
      next_b{{ i }} = bitcast<vec4u>(load_codes(row, at / {{ 128 // bits }}u * 4u));
      next_scale{{ i }} = fetch_scales(at / 32u / {{ group_blocks }}, row);
    {% else %}
      next_b{{ i }} = fetch_b(batch, {{ within("k + tile_row", 1) }}, min(left + tile_column * {{ per }}u, ({{ N }} - 1u) / {{ per }}u * {{ per }}u));
    {% endif %}
  {% endcall %}
  }
{% endmacro %}
{% macro or_zeros(value, k) %}{{ "select(vec4u(), %s, %s < end)" % (value, k) if ragged else value }}{% endmacro %}
{% macro stash() %}
  {% call(i) each_vector(BM, depth, threads) %}
      tile[tile_row * {{ a_pitch }}u + tile_column] = {{ or_zeros("finish_a(next_a%d)" % i, "k + tile_column * %du" % per) }};
  {% endcall %}
  {% call(i) each_vector(b_rows, b_width, threads) %}
    {% if quantized %}
      {% set count = 128 // bits // per %}
      {% if d.kind %}
      let pair = factors(next_scale{{ i }}, tile_row % 4u);
      let scale = pair.x;
      {{ "watch_range(abs(scale) * %d.0 + abs(pair.y) * %d.0);" % (2 ** (d.kind.bits - 1), 32 if d.has_halves else 1) if per == 8 }}
      {% else %}
      let scale = finish_scales(next_scale{{ i }});
      {{ "watch_range(scale * %d.0);" % 2 ** (bits - 1) if per == 8 }}
      {% endif %}
      {% macro four(n) %}{{ levels(d, "next_b%d[%d]" % (i, n * bits // 8), n % (8 // bits), "high_bits(next_scale%d, %du)[tile_row %% 4u]" % (i, n // 2)) }} * {{ "pair.y" if d.has_halves and n >= 4 else "scale" }}{{ " + pair.y" if d.has_offsets }}{% endmacro %}
      {% for j in range(count) %}
      tile[{{ b_start }}u + tile_row * {{ b_pitch }}u + tile_column * {{ count }}u + {{ j }}u] =
        {% if per == 4 %}
        bitcast<vec4u>({{ four(j) }});
        {% elif bits == 4 and half_scales %}
        {{ scaled_halves(d, "next_b%d[%d]" % (i, j), "f16(scale)") }};
        {% else %}
        pack_halves({{ four(2 * j) }}, {{ four(2 * j + 1) }});
        {% endif %}
      {% endfor %}
    {% else %}
      tile[{{ b_start }}u + tile_row * {{ b_pitch }}u + tile_column] = {{ or_zeros("finish_b(next_b%d)" % i, "k + tile_row") }};
    {% endif %}
  {% endcall %}
{% endmacro %}

fn body(group: u32, thread: u32) {
{{ tile_position(BM, BN) }}
{{ enter_tile(d) if quantized }}
  let last_row = {{ M }} - 1u;
  // A subgroup has every `down`-th row of matrices, and neighbouring columns.
  let down = subgroup / {{ grid.across }}u % {{ grid.down }}u;
  let across = subgroup % {{ grid.across }}u;
  let slice = subgroup / {{ grid.across * grid.down }}u % {{ grid.slices }}u;
{% set k_step, n_step = unit.K // per, unit.N // per %}
{% set b_k, b_n = (k_step, unit.N * b_pitch) if quantized else (unit.K * b_pitch, n_step) %}
  let own_a = down * {{ unit.M * a_pitch }}u + slice * {{ k_step }}u;
  let own_b = {{ b_start }}u + across * {{ grid.columns * b_n }}u + slice * {{ b_k }}u;
{% for r in rows %}
  {% for c in columns %}var sum{{ r }}_{{ c }} = Sums(); {% endfor +%}
{% endfor %}

  let steps = (max(end, start) - start + {{ BK - 1 }}u) / {{ BK }}u;
  {
    let k = start;
{{ fetch_if("steps > 0u") }}
{{ stash() }}
  }
  for (var step = 1u; step <= steps; step++) {
    let k = start + step * {{ BK }}u;
    workgroupBarrier();
{{ fetch_if("step < steps") }}
    {{ working }} {
{% call repeat("i", BK // unit.K // grid.slices, unit.is_emulated) %}
  {% for r in rows %}
      let a{{ r }} = {{ load_matrix("Left", "own_a + i * %du + %du" % (grid.slices * k_step, r * grid.down * unit.M * a_pitch), a_pitch) }};
  {% endfor %}
  {% for c in columns %}
      let b{{ c }} = {{ load_matrix("Right", "own_b + i * %du + %du" % (grid.slices * b_k, c * b_n), b_pitch, quantized) }};
    {% for r in rows %}
      {{ multiply_add_matrices("sum%d_%d" % (r, c), "a%d" % r, "b%d" % c) }}
    {% endfor %}
  {% endfor %}
{% endcall %}
    }
    workgroupBarrier();
    if (step < steps) {
{{ stash() }}
    }
  }

{# As many rows of matrices leave at a time as fit. Each slice has its own copy of them. #}
{% set pitch, band, parts = BN // 4 + 2, grid.down * unit.M, 2 if gate else 1 %}
{% set count = grid.rows_at_once(vectors // (pitch * band * grid.slices)) %}
{% set height, turns = count * band, grid.rows // count %}
{% set keeps_column = threads % (BN // 4 // parts) == 0 %}
  {# Code that runs only once waits for its instructions. No launch has that many groups, so
     the start is 0, but not to the driver, which would unroll this loop. #}
  {{ "for (var turn = u32(group == 0x7654321u); turn < %du; turn++) {" % turns if turns > 1 else "{ let turn = 0u;" }}
    workgroupBarrier();
    {{ working }} {
  {% for first in range(0, grid.rows, count) %}
      {{ "if (turn == %du)" % (first // count) if turns > 1 }} {
    {% for r in range(count) %}{% for c in columns %}
        {{ store_matrix("sum%d_%d" % (first + r, c), "(slice * %du + down * %du) * %du + across * %du + %du" % (height, unit.M, pitch, grid.columns * unit.N // 4, r * band * pitch + c * unit.N // 4), pitch) }}
    {% endfor %}{% endfor %}
      }
  {% endfor %}
    }
    workgroupBarrier();
    {# Places past the edge store the last one's sums again. With no branch between the stores, the
       loads of an epilogue overlap. #}
    {{ "if (left + thread %% %du * %du < %s)" % (BN // 4 // parts, 4 * parts, N) if keeps_column }} {
  {% call(i) each_vector(height, BN // 4 // parts, threads) %}
      {% set row = "min(top + turn * %du + tile_row, last_row)" % height %}
      let column = {{ "tile_column" if keeps_column else "min(tile_column, (%s - 1u - left) / %du)" % (N, 4 * parts) }};
      store_sums({{ target("layer", row) if quantized else "layer, " ~ row }}, {{ "%du + " % start if quantized and start }}left + column * {{ 4 * parts }}u
      {%- for part in range(parts) %}, {% for z in range(grid.slices) %}{{ " + " if z }}bitcast<vec4f>(tile[tile_row * {{ pitch }}u + column * {{ parts }}u + {{ z * height * pitch + part }}u]){% endfor %}{% endfor %});
  {% endcall %}
    }
  }
}
