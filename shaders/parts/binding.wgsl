{# One storage: its buffers, and functions that hide how elements are packed into them. #}
{% set unit = "u32" if words == 1 else "vec%du" % words %}
{% set raw = "u32" if bits <= 32 else "vec%du" % (bits // 32) %}
{% set per_word = 32 // bits if bits < 32 else 1 %}
{% set mask = "%du" % (2 ** [bits, 32] | min - 1) %}
{# Runs `caller` on the buffer that holds unit `index`. #}
{% macro located(index) %}
  {% for part in range(parts) %}
  {{ "if (%s / %du == %du)" % (index, per_part, part) if not loop.last }} {
    {{ caller("b%d_%d[%s]" % (n, part, index if parts == 1 else "%s %% %du" % (index, per_part))) }}
  } {{ "else" if not loop.last }}
  {% endfor %}
{% endmacro %}
{% for part in range(parts) %}
@group(0) @binding({{ first + part }})
var<storage, {{ "read_write" if writable else "read" }}> b{{ n }}_{{ part }}: array<{{ "atomic<u32>" if atomic else unit }}>;
{% endfor %}
fn decode_{{ n }}(w: {{ raw }}) -> {{ T }} { return {{ decode }}; }
{% if readable %}
fn fetch{{ "8" if packed }}_{{ n }}(i: u32) -> {{ unit }} {
  {% call(cell) located("i") %}return {{ cell }};{% endcall %}
}
  {% if packed %}
    {% set unit, words = "vec2u", 2 %}
fn fetch_{{ n }}(i: u32) -> vec2u {
  let w = fetch8_{{ n }}(i / 2u);
  return select(w.xy, w.zw, i % 2u == 1u);
}
  {% endif %}
  {% if scalar %}
fn word_{{ n }}(i: u32) -> {{ raw }} {
  let j = i / {{ per_word }}u;
  return fetch_{{ n }}({{ "j)" if bits > 32 or words == 1 else "j / %du)[j %% %du]" % (words, words) }};
}
fn get_{{ n }}(i: u32) -> {{ T }} {
  return decode_{{ n }}(word_{{ n }}(i){{ " >> (i %% %du * %du)" % (per_word, bits) if bits < 32 }});
}
  {% endif %}
  {% if vector %}
alias Unit_{{ n }} = {{ unit }};
fn unpack4_{{ n }}(w: {{ unit }}) -> vec4<{{ T }}> {
    {% if half %}
  return vec4f(unpack2x16float(w.x), unpack2x16float(w.y));
    {% else %}
  return vec4({% for lane in range(4) %}decode_{{ n }}(w{{ "[%d]" % (lane // per_word) if words > 1 }} >> {{ lane % per_word * bits }}u), {% endfor %});
    {% endif %}
}
  {% endif %}
{% endif %}
{% if writable %}
fn encode_{{ n }}(v: {{ T }}) -> {{ raw }} { return {{ encode }}; }
  {% if vector %}
fn put4_{{ n }}(i: u32, v: vec4<{{ T }}>) {
    {% if half %}
  let w = vec2u(pack2x16float(v.xy), pack2x16float(v.zw));
    {% else %}
  let w = {{ unit }}({% for word in range(words) %}{% for k in range(per_word) %}{{ " | " if k }}(encode_{{ n }}(v[{{ word * per_word + k }}]) << {{ k * bits }}u){% endfor %}{{ ", " if not loop.last }}{% endfor %});
    {% endif %}
  {% call(cell) located("i") %}{{ cell }} = w;{% endcall %}
}
  {% elif not atomic %}
fn put_{{ n }}(i: u32, v: {{ T }}) {
  {% call(cell) located("i") %}{{ cell }} = encode_{{ n }}(v);{% endcall %}
}
  {% elif bits > 32 %}
// A 64-bit sum: whoever wraps the low word carries into the high one.
fn put_{{ n }}(i: u32, v: vec2u) {
  var old = 0u;
  let low = 2u * i;
  let high = low + 1u;
  {% call(cell) located("low") %}old = atomicAdd(&{{ cell }}, v.x);{% endcall %}
  {% call(cell) located("high") %}atomicAdd(&{{ cell }}, v.y + u32(old + v.x < old));{% endcall %}
}
  {% elif bits == 32 and update in ("a + b", "a * b") %}
{% set identity = {"f32": ["0x80000000u", "0x3f800000u"], "i32": ["0u", "1u"]}[T][(update == "a * b") | int] %}
// Takes the cell's value out and puts the combination back, carrying on with whatever another
// thread put there meanwhile. Retrying a compare-and-swap would be quadratic in the rivals.
fn put_{{ n }}(i: u32, value: {{ T }}) {
  {% call(cell) located("i") %}
    {% if T == "i32" and update == "a + b" %}
    atomicAdd(&{{ cell }}, encode_{{ n }}(value));
    {% else %}
    var carried = encode_{{ n }}(value);
    while (carried != {{ identity }}) {
      let a = decode_{{ n }}(atomicExchange(&{{ cell }}, {{ identity }}));
      let b = decode_{{ n }}(carried);
      carried = atomicExchange(&{{ cell }}, encode_{{ n }}({{ update }}));
    }
    {% endif %}
  {% endcall %}
}
  {% else %}
fn put_{{ n }}(i: u32, b: {{ T }}) {
  let j = i / {{ per_word }}u;
  let shift = i % {{ per_word }}u * {{ bits }}u;
  let others = ~({{ mask }} << shift);
  {% call(cell) located("j") %}
    {% if update %}
    var old = atomicLoad(&{{ cell }});
    loop {
      let a = decode_{{ n }}(old >> shift);
      let fresh = (old & others) | (encode_{{ n }}({{ update }}) << shift);
      if (fresh == old) { break; }
      let swap = atomicCompareExchangeWeak(&{{ cell }}, old, fresh);
      if (swap.exchanged) { break; }
      old = swap.old_value;
    }
    {% else %}
    atomicAnd(&{{ cell }}, others);
    atomicOr(&{{ cell }}, encode_{{ n }}(b) << shift);
    {% endif %}
  {% endcall %}
}
  {% endif %}
{% endif %}
