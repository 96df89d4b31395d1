{# Many rows of x, as `quantized_rows.wgsl` leaves them, times quantized weights [rows, K].
   A workgroup takes BM rows of x and BN of the weights, KB blocks of K at a time, and a thread
   TM by 8 of those. `slices` copies of the thread grid share each step, and are summed at the end.
   A line of the tile holds one word for each row: a float, or with `int8` four int8 values.
   With `rolled` the code is short: loops stay loops, and nothing is fetched ahead. #}
{% from "parts/experts.wgsl" import declare_tile_decoder, enter_tile, target with context %}
{% from "parts/matmul.wgsl" import declare_epilogue with context %}
{% from "parts/quantized.wgsl" import levels with context %}
{% from "parts/tiles.wgsl" import each_vector, registers, multiply_add, repeat %}
{% set d, bits = decoder, decoder.bits %}
{% set TX, TY = BN // 8, BM // TM %}
{% set plane, a_pitch, b_pitch = TX * TY, BM // 4, BN // 4 + 1 %}
{% set threads = plane * slices %}
{% set a_lines, b_lines = (10, 9 + d.has_offsets) if int8 else (32, 32) %}
{% set words = KB * bits %}
{# The lines that one pass of a slice reads form a page, within which its indices are constants. #}
{% set pages, a_page, b_page = (KB, a_lines, b_lines) if int8 else (4 * KB, 8, 8) %}
{# FXC is quicker without pages, whose indices it would divide and multiply again. #}
{% set flat = rolled and not int8 %}
{% if flat %}
var<workgroup> a_tile: array<vec4u, {{ 32 * KB * a_pitch }}>;
var<workgroup> b_tile: array<vec4u, {{ 32 * KB * b_pitch }}>;
{% else %}
var<workgroup> a_tile: array<array<array<vec4u, {{ a_pitch }}>, {{ a_page }}>, {{ pages }}>;
var<workgroup> b_tile: array<array<array<vec4u, {{ b_pitch }}>, {{ b_page }}>, {{ pages }}>;
{% endif %}
{% macro nth(name, i) -%}
  {% set pitch, page = (a_pitch, a_page) if name == "a" else (b_pitch, b_page) -%}
  {{ name }}_tile{% if flat %}[{{ i }}]{% else %}[{{ i }} / {{ pitch * page }}u][{{ i }} / {{ pitch }}u % {{ page }}u][{{ i }} % {{ pitch }}u]{% endif %}
{%- endmacro %}
{# A tile's line, up to the index along it. #}
{% macro along(name, line) -%}
  {{ name }}_tile{% if flat %}[{{ line }} * {{ a_pitch if name == "a" else b_pitch }}u + {% else %}[page][{{ line }}][{% endif %}
{%- endmacro %}
{{ declare_epilogue(gate) }}
{{ declare_tile_decoder(d, by_words=True) }}
{# Blocks and rows past the end repeat the last ones. #}
{% macro fetch() %}
  {% call(i) each_vector(KB * a_lines, a_pitch, threads) %}
      next_a{{ i }} = bitcast<vec4u>(load_rows(min({{ a_lines }}u * first + tile_row, {{ a_lines }}u * {{ blocks }} - 1u), min(top + tile_column * 4u, ({{ M }} - 1u) / 4u * 4u)));
  {% endcall %}
  {% call(i) each_vector(BN // 4, words, threads) %}
      // A thread's two vectors of columns lie TX apart, so that neighbours read different banks.
      let row = min(left + tile_row % {{ TX }}u * 8u + tile_row / {{ TX }}u * 4u, last / 4u * 4u);
      let word = min({{ bits }}u * first + tile_column, {{ bits }}u * {{ blocks }} - 1u);
      next_b{{ i }} = bitcast<vec4u>(vec4i({% for r in range(4) %}load_codes(min(row + {{ r }}u, last), word), {% endfor %}));
      next_scales{{ i }} = fetch_scales(word / {{ bits }}u / {{ group_blocks }}, row);
  {% endcall %}
{% endmacro %}
{% macro a_line(line) %}array({% for g in range(TM // 4) %}{{ along("a", line) }}ty + {{ g * TY }}u], {% endfor %}){% endmacro %}
{% macro b_line(line) %}array({{ along("b", line) }}tx], {{ along("b", line) }}tx + {{ TX }}u]){% endmacro %}
{% macro multiply_line(line) %}
      {
        let a = {{ a_line(line) }};
        let b = {{ b_line(line) }};
  {% for r in range(TM) %}
{{ multiply_add(numbered("sum%d_%%d" % r, 2), "bitcast<f32>(a[%d][%d])" % (r // 4, r % 4), ["bitcast<vec4f>(b[0])", "bitcast<vec4f>(b[1])"]) }}
  {% endfor %}
      }
{% endmacro %}
{# Repeats `caller` for the thread's results, with the indices into a line of each operand. #}
{% macro results() %}
  {% for r in range(TM) %}
      {% for c in range(8) %}{{ caller("%d_%d" % (r, c), "[%d][%d]" % (r // 4, r % 4), "[%d][%d]" % (c // 4, c % 4), r) }} {% endfor +%}
  {% endfor %}
{% endmacro %}

{% set at = target("0u", "row") ~ ", column" ~ (" + %du" % start if start else "") %}
fn finish(row: u32, column: u32, low: vec4f, high: vec4f) {
  if (row < {{ M }} && column < {{ N }}) {
{% if gate %}
    store_sums({{ at }}, low, high);
{% else %}
    store_sums({{ at }}, low);
    if (column + 4u < {{ N }}) { store_sums({{ at }} + 4u, high); }
{% endif %}
  }
}

fn body(group: u32, thread: u32) {
  let top = group % {{ tiles_m }} * {{ BM }}u;
  let left = group / {{ tiles_m }} * {{ BN }}u;
{{ enter_tile(d) }}
  let last = {{ N }} - 1u;
  let tx = thread % {{ TX }}u;
  let ty = thread % {{ plane }}u / {{ TX }}u;
  let slice = thread / {{ plane }}u;
  {% for r in range(TM) %}var sum{{ r }}_0 = vec4f(); var sum{{ r }}_1 = vec4f(); {% endfor +%}
{{ registers("next_a", "vec4u", KB * a_lines, a_pitch, threads) }}
{{ registers("next_b", "vec4u", BN // 4, words, threads) }}
{{ registers("next_scales", "Fetched_scales", BN // 4, words, threads) }}

  var first = {{ zero if rolled else "0u" }};  {#- FXC simulates a loop whose count it knows. +#}
{{ fetch() if not rolled }}
  while (first < {{ blocks }}) {
{{ fetch() if rolled }}
{% call(i) each_vector(KB * a_lines, a_pitch, threads) %}
      {{ along("a", "tile_row") if flat else "a_tile[tile_row / %du][tile_row %% %du][" % (a_page, a_page) }}tile_column] = {{ "select(vec4u(), next_a%d, first + tile_row / %du < %s)" % (i, a_lines, blocks) if ragged else "next_a%d" % i }};
{% endcall %}
{% call(i) each_vector(BN // 4, words, threads) %}
      let page = tile_column / {{ bits }}u * {{ pages // KB }}u;
      let line = tile_column % {{ bits }}u;
      let place = tile_row;
  {% if d.has_halves %}
      let scales = select(finish_scales(next_scales{{ i }}), finish_second(next_scales{{ i }}), line >= 2u);
  {% else %}
      let scales = finish_scales(next_scales{{ i }});
  {% endif %}
      {{ "let offsets = finish_second(next_scales%d);" % i if d.has_offsets }}
      {{ "let high = high_bits(next_scales%d, line);" % i if d.high_bits }}
  {% if int8 and d.high_bits %}
    {# A byte holds 8 times the level, and not the 16 that the activations' scales allow for. #}
    {% for r in range(4) %}
      let codes{{ r }} = (wide_codes(next_b{{ i }}[{{ r }}], high[{{ r }}], 1u) << vec2u(3u)) ^ vec2u(0x80808080u);
    {% endfor %}
      b_tile[page][line][place] = vec4u(codes0.x, codes1.x, codes2.x, codes3.x);
      b_tile[page][line + 4u][place] = vec4u(codes0.y, codes1.y, codes2.y, codes3.y);
      if (line == 0u) { b_tile[page][8][place] = bitcast<vec4u>(2.0 * scales); }
  {% elif int8 %}
      b_tile[page][line][place] = ((next_b{{ i }} << vec4u(4u)) & vec4u(0xf0f0f0f0u)) ^ vec4u(0x80808080u);
      b_tile[page][line + 4u][place] = (next_b{{ i }} & vec4u(0xf0f0f0f0u)) ^ vec4u(0x80808080u);
      if (line == 0u) { b_tile[page][8][place] = bitcast<vec4u>(scales); }
  {% else %}
    {% for half in range(8 // bits) %}
      let four{{ half }} = transpose(mat4x4f({% for r in range(4) %}{{ levels(d, "next_b%d[%d]" % (i, r), half, "high[%d]" % r) }}, {% endfor %}));
      {% for e in range(4) %}
        {% set ahead = (4 * half + e) * bits %}
      {{ along("b", "(8u * page + line + %du)" % ahead) if flat else "b_tile[page + %du][line + %du][" % (ahead // 8, ahead % 8) }}place] = bitcast<vec4u>(four{{ half }}[{{ e }}] * scales{{ " + offsets" if d.has_offsets }});
      {% endfor %}
    {% endfor %}
  {% endif %}
      {{ "if (line == 1u) { b_tile[page][9][place] = bitcast<vec4u>(16.0 * offsets); }" if int8 and d.has_offsets }}
{% endcall %}
    workgroupBarrier();
    first += {{ KB }}u;
{{ fetch() if not rolled }}
{% if int8 %}
  {% for block in range(0, KB, slices) %}
    {
      let page = slice + {{ block }}u;
      let a_scales = {{ a_line(9) }};
      let upper = {{ a_line(8) }};
    {% for r in range(TM) %}
      let met{{ r }} = {{ b_line("a_scales[%d][%d] & 7u" % (r // 4, r % 4)) }};
    {% endfor %}
      // Added to the bits of 1.5 * 2^23, a sum is a float with no conversion.
    {% call(n, row, column, r) results() %}var dots{{ n }} = (dot4I8Packed(upper{{ row }}, met{{ r }}{{ column }}) << 5u) + 0x4b400000;{% endcall %}
    {% for line in range(8) %}
      let a{{ line }} = {{ a_line(line) }};
      let b{{ line }} = {{ b_line(line) }};
      {% call(n, row, column, r) results() %}dots{{ n }} += dot4I8Packed(a{{ line }}{{ row }}, b{{ line }}{{ column }});{% endcall %}
    {% endfor %}
    {% if d.has_offsets %}
      // An offset multiplies the sum of the block's activations.
      {% for r in range(TM) %}
        {% set row = "[%d][%d]" % (r // 4, r % 4) %}
      let total{{ r }} = bitcast<f32>(a_scales{{ row }}) * f32(dot4I8Packed(upper{{ row }}, 0x20202020u){% for line in range(8) %} + dot4I8Packed(a{{ line }}{{ row }}, 0x01010101u){% endfor %});
{{ multiply_add(numbered("sum%d_%%d" % r, 2), "total%d" % r, ["bitcast<vec4f>(b_tile[page][9][tx])", "bitcast<vec4f>(b_tile[page][9][tx + %du])" % TX]) }}
      {% endfor %}
    {% endif %}
      let b_scales = {{ b_line(8) }};
    {% call(n, row, column, r) results() %}{ let scale = bitcast<f32>(b_scales{{ column }}); {% set sum = "sum%d_%s" % (r, column[1] ~ column[3:]) %}{{ sum }} = fma(fma(bitcast<f32>(dots{{ n }}), scale, scale * -12582912.0), bitcast<f32>(a_scales{{ row }}), {{ sum }}); }{% endcall %}
    }
  {% endfor %}
{% elif rolled %}
    for (var line = slice; line < {{ 8 * pages }}u; line += {{ slices }}u) {
{{ multiply_line("line") }}
    }
{% else %}
    for (var page = slice; page < {{ pages }}u; page += {{ slices }}u) {
  {% for line in range(8) %}
{{ multiply_line(line) }}
  {% endfor %}
    }
{% endif %}
    workgroupBarrier();
  }

  {{ "var" if rolled else "let" }} sums = array({% for r in range(TM) %}sum{{ r }}_0, sum{{ r }}_1, {% endfor %});
{% call repeat("r", TM, rolled) %}
    let row = top + 4u * (ty + r / 4u * {{ TY }}u) + r % 4u;
    let low = sums[2u * r];
    let high = sums[2u * r + 1u];
  {% if slices == 1 %}
    finish(row, left + 8u * tx, low, high);
  {% else %}
    {{ nth("a", "thread") }} = bitcast<vec4u>(low);
    {{ nth("b", "thread") }} = bitcast<vec4u>(high);
    workgroupBarrier();
    if (slice == 0u) {
      finish(row, left + 8u * tx{% for name in "ab" %}, {% for z in range(slices) %}{{ " + " if z }}bitcast<vec4f>({{ nth(name, "(thread + %du)" % (z * plane)) }}){% endfor %}{% endfor %});
    }
    workgroupBarrier();
  {% endif %}
{% endcall %}
}
