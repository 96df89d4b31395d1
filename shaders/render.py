"""Renders templates, and completes a shader with the library functions that it calls."""

import re
from functools import cache, lru_cache
from pathlib import Path

import jinja2

_FOLDER = Path(__file__).parent
_NAME = re.compile(r"[A-Za-z_]\w*")
_DEFINITION = re.compile(r"^(?=fn |const |struct )", re.MULTILINE)

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
# numbered("sum%d", 2) is ["sum0", "sum1"].
_environment.globals["numbered"] = lambda form, count: [form % i for i in range(count)]


def render(template: str, **variables: object) -> str:
    return _render(template, _Variables(variables))


class _Variables(dict[str, object]):
    """Hashable by its text, so that a model's repeated layers are rendered once."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@lru_cache(maxsize=1024)
def _render(template: str, variables: _Variables) -> str:
    return _environment.get_template(f"{template}.wgsl").render(variables)


@cache
def library(fast_math: bool) -> dict[str, str]:
    """The functions, constants and structs of `library/`, by name. Each starts a line."""
    replacements = _definitions(_FOLDER / "library" / "fast_math") if fast_math else {}
    return _definitions(_FOLDER / "library") | replacements


def _definitions(folder: Path) -> dict[str, str]:
    definitions: dict[str, str] = {}
    for path in sorted(folder.glob("*.wgsl")):
        text = re.sub(r" *//.*", "", path.read_text(encoding="utf-8"))
        for definition in _DEFINITION.split(text)[1:]:
            name = _NAME.findall(definition)[1]
            assert name not in definitions, f"{name} is defined twice"
            definitions[name] = definition.strip()
    return definitions


def with_library(code: str, fast_math: bool) -> str:
    """Appends only what `code` needs, since compile time grows with the text."""
    known = library(fast_math)
    needed: dict[str, str] = {}
    pending = [re.sub(r"//.*", "", code)]
    while pending:
        for name in sorted((set(_NAME.findall(pending.pop())) & known.keys()) - needed.keys()):
            needed[name] = known[name]
            pending.append(known[name])
    return "\n".join([code, *needed.values()])
