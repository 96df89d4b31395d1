"""Tokenizers and templates, which need no GPU."""

import json
from codecs import BOM_UTF8

import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from delegate import FormatError, InputError
from delegate.export.llm.sources import load_tokenizer
from delegate.llm.text import Text

TEMPLATE = """\
{% for m in messages %}
  {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
{{ bos_token + m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}{{ bos_token }}a:{% endif %}"""
MESSAGES = [{"role": "user", "content": "Hé {{ 1 + 1 }}"}]


def byte_tokenizer():
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def piece_tokenizer():
    """As Llama 2's: spaces lead their words, and unknown characters fall back to bytes."""
    pieces = ["▁", *"abc", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, piece_tokenizer])
def test_text_streams_in_whole_characters(tokenizer):
    text, line = Text.of(tokenizer()), "a é😀日本語語é  b c"
    assert list(text.stream(text.encode(line))) == list(line)
    assert "".join(text.stream(text.encode("a 😀")[:-3])) == "a \N{REPLACEMENT CHARACTER}"
    for cut in range(1, len(line)):
        head = text.encode(line[:cut])
        assert "".join(text.stream(text.encode(line)[len(head) :], after=head)) == line[cut:]


def test_a_template_renders_as_in_transformers(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    for source in (tokenizer, tmp_path, tmp_path / "tokenizer.json"):
        assert Text.of(source).render(MESSAGES) == expected
        assert Text.of(source).end_ids == [1]
    for messages, reason in ([{"role": "tool"}], "no tools"), ("Hi", "expected a list"):
        with pytest.raises(InputError, match=reason):
            Text.of(tokenizer).render(messages)


VARIABLES_TEMPLATE = """\
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for d in documents or [] %}{{ d.text }}{% endfor %}
{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content | trim }}]{% endfor %}
{% if add_generation_prompt %}{{ 'now' if enable_thinking is false else 'hm' }}{% endif %}"""


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"enable_thinking": False, "documents": [{"text": "<é>"}]},
        {"tools": [{"type": "function", "function": {"name": "<é>"}}]},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_variables_reach_the_template_as_in_transformers(variables):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": VARIABLES_TEMPLATE, "tool_use": "T" + VARIABLES_TEMPLATE}
    messages = [{"role": "assistant", "content": None, "reasoning": "so"}, *MESSAGES]
    given = {"add_generation_prompt": True, **variables}
    # Only later versions of transformers drop a None and rename the reasoning themselves.
    standard = [{"role": "assistant", "reasoning_content": "so"}, *MESSAGES]
    expected = tokenizer.apply_chat_template(standard, tokenize=False, **given)
    assert Text.of(tokenizer).render(messages, **variables) == expected


@pytest.mark.parametrize("name", ["tools", "enable_thinking", "m", "messages"])
def test_a_variable_that_the_template_never_reads_is_refused(name):
    with pytest.raises(InputError, match=f"{name}: .* never reads"):
        Text.of(byte_tokenizer()).render(MESSAGES, **{name: [{}]})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_in_a_tokenizers_file_is_dropped(tmp_path, name):
    plain = byte_tokenizer()
    plain.save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(BOM_UTF8 + (tmp_path / name).read_bytes())
    expected = plain.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    sources = [tmp_path, load_tokenizer(tmp_path, model=None)]
    if name.endswith(".jinja"):
        sources.append(hf.AutoTokenizer.from_pretrained(tmp_path))
    for text in map(Text.of, sources):
        assert text.encode(text.render(MESSAGES), add_special_tokens=False) == expected
        assert text.end_ids == [1]


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{% if"]
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(FormatError, match="chat template"):
        Text("", json.dumps({"chat_template": template})).render(MESSAGES)
