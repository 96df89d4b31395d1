"""Skips cffi's parser for simple type names, which saves a second in opening a device.

To read a type's name, cffi parses every typedef of the library again, and wgpu names some forty
types. Nearly all are a plain name, or a pointer to or an array of one, and need no parser.
"""

import re
from typing import Any

from cffi import model

_SIMPLE = re.compile(r"(\w+) *(?:(\*)|\[(\d*)\])? *")


def shortcut_type_parsing(ffi: Any) -> None:
    parser = getattr(ffi, "_parser", None)
    if parser is None or not hasattr(parser, "_declarations"):  # another cffi: slower, but right
        return
    parse_fully = parser.parse_type

    def parse_type(text: str) -> Any:
        match = _SIMPLE.fullmatch(text)
        declared = parser._declarations.get(f"typedef {match[1]}") if match else None
        if match and match[1] in model.PrimitiveType.ALL_PRIMITIVE_TYPES:
            declared = model.PrimitiveType(match[1]), 0
        if match is None or declared is None:
            return parse_fully(text)
        base, qualifiers = declared
        if match[2]:
            return model.PointerType(base, qualifiers)
        if match[3] is not None:
            return model.ArrayType(base, int(match[3]) if match[3] else None)
        return base

    parser.parse_type = parse_type
