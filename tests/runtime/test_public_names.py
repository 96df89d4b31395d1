"""Programs are written against public_names.txt. Add to it; never rename, remove or reorder."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import delegate
import delegate.export
import delegate.llm
from delegate import cli

LINES = Path(__file__).with_name("public_names.txt").read_text().splitlines()
NAMES = {line.split()[0]: line.split()[1:] for line in LINES if not line.startswith("$")}


def parameters(function):
    """As in `*name=default`, where the star marks one that only a keyword gives."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_parameters(name):
    found, promised = attrgetter(name.removeprefix("delegate."))(delegate), NAMES[name]
    if promised:
        now = parameters(found)
        positional = [each for each in promised if not each.startswith("*")]
        assert now[: len(positional)] == positional and set(promised) <= set(now)
        assert all("=" in each for each in set(now) - set(promised)), "a new one needs a default"


@pytest.mark.parametrize("module", [delegate, delegate.export, delegate.llm])
def test_every_public_name_is_listed(module):
    assert {f"{module.__name__}.{name}" for name in module.__all__} <= set(NAMES)


def test_the_errors_have_one_base():
    for name in ("FormatError", "InputError", "UnsupportedError", "DeviceError"):
        assert issubclass(getattr(delegate, name), delegate.DelegateError)


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("$")])
def test_a_command_keeps_its_flags(line, capsys):
    _, command, *flags = line.split()
    assert cli.main([command, "--help"]) == 0
    offered = re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", capsys.readouterr().out, re.MULTILINE)
    assert {*flags, "-h", "--help"} == set(offered)


def test_every_command_is_listed():
    assert {line.split()[1] for line in LINES if line.startswith("$")} == set(cli.COMMANDS)
