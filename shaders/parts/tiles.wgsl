{# What the tiled kernels share: loading a tile, and the inner product on multiply-adds. #}

{# Spreads a tile of `rows` by `width` vectors over the threads, row after row. The caller's code
   runs for each vector of a thread, with `tile_row` and `tile_column` set, and gets its number. #}
{% macro each_vector(rows, width, threads) %}
  {% for first in range(0, rows * width, threads) %}
    {{ "if (thread < %du)" % (rows * width - first) if first + threads > rows * width }} {
    {% if threads % width %}
      let tile_row = (thread + {{ first }}u) / {{ width }}u;
      let tile_column = (thread + {{ first }}u) % {{ width }}u;
    {% else %}
      let tile_row = thread / {{ width }}u + {{ first // width }}u;
      let tile_column = thread % {{ width }}u;
    {% endif %}
{{ caller(loop.index0) }}
    }
  {% endfor %}
{% endmacro %}

{# The variables NAME0, NAME1 and so on, which hold a thread's vectors from fetching to stashing. #}
{% macro registers(name, type, rows, width, threads) %}
  {% for first in range(0, rows * width, threads) %}var {{ name }}{{ loop.index0 }} = {{ type }}(); {% endfor +%}
{% endmacro %}

{# One step of the inner product: each of `sums` gains `scalar` times its one of `vectors`. #}
{% macro multiply_add(sums, scalar, vectors) %}
  {% for sum in sums %}{{ sum }} = fma(vec4f({{ scalar }}), {{ vectors[loop.index0] }}, {{ sum }}); {% endfor +%}
{% endmacro %}

{# Runs the caller's code with `name` from 0 to `count` - 1. It is unrolled, unless `as_loop`. #}
{% macro repeat(name, count, as_loop) %}
  {% for i in range(1 if as_loop else count) %}
    {{ "for (var %s = 0u; %s < %du; %s++) {" % (name, name, count, name) if as_loop else "{ const %s = %du;" % (name, i) }}
{{ caller() }}
    }
  {% endfor %}
{% endmacro %}
