"""Each family's way of writing a call, whole and a character at a time."""

import json

import pytest

from delegate.serve.tool_calls import CallFinder

TOOLS = {
    "clock": {"properties": {"city": {"type": "string"}, "hours": {"type": "integer"}}},
    "nothing": {},
}
ARGUMENTS = {"city": "7", "hours": 24}
TEXT = json.dumps(ARGUMENTS)
OBJECT = f'{{"name": "clock", "arguments": {TEXT}}}'
PARAMETERS = "<parameter=city>\n7\n</parameter>\n<parameter=hours>\n24\n</parameter>\n"
PAIRS = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>" for k, v in ARGUMENTS.items())
MARKED = [
    f"<tool_call>\n{OBJECT}\n</tool_call>",
    f"<tool_call>\n<function=clock>\n{PARAMETERS}</function>\n</tool_call>",
    f"<tool_call>clock\n{PAIRS}</tool_call>",
    f'<|python_tag|>{{"name": "clock", "parameters": {TEXT}}}',
    f"<function=clock>{TEXT}</function>",
    f"[TOOL_CALLS] [{OBJECT}]",
    f"[TOOL_CALLS]clock[ARGS]{TEXT}",
    f"<|tool_call|>[{OBJECT}]<|/tool_call|>",
    "<|tool_call_start|>[clock(city='7', hours=24)]<|tool_call_end|>",
]


def found(text):
    results = []
    for pieces in ([text], text):
        finder = CallFinder(TOOLS)
        passed = "".join(map(finder.add, pieces))
        rest, calls = finder.finish()
        results.append((passed + rest, [(name, json.loads(x)) for name, x in calls]))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("call", MARKED)
def test_a_marked_call_is_found(call):
    assert found(call) == ("", [("clock", ARGUMENTS)])
    assert found(f"One moment.\n\n{call}\n{call}") == ("One moment.", [("clock", ARGUMENTS)] * 2)


@pytest.mark.parametrize("call", [OBJECT, f" [{OBJECT}]", '[clock(city="7", hours=24)]'])
def test_a_call_with_no_mark_is_found_at_the_start(call):
    assert found(call) == ("", [("clock", ARGUMENTS)])
    assert found(f"Like {call}") == (f"Like {call}", [])


def test_a_call_may_have_no_arguments():
    for call in ('{"name": "nothing"}', "nothing", "<function=nothing>\n</function>"):
        assert found(f"<tool_call>{call}</tool_call>") == ("", [("nothing", {})])


@pytest.mark.parametrize(
    "text",
    [
        " a <tool b\n",
        '{"name": "clock", "age": 3}',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"hours": NaN}}</tool_call>',
        f"So <tool_call>{OBJECT[:-3]}",
        "[clock(city=open('x'))]",
        "[1, 2]",
        "[" * 2000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_text(text):
    assert found(text) == (text, [])
