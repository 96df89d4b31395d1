"""The files of a web folder."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from delegate.compiler.ir.trace import Trace
from delegate.ops.ir.caps import Caps
from delegate.web.tier import Data, Tier
from delegate.web.weights import Weights

MANIFEST = "delegate.json"
_FORMAT, _VERSION = "delegate-web", 2
_HERE = Path(__file__).parent
_MODULES = ("errors", "dtypes", "numbers", "inputs", "files", "gpu", "routine", "delegate")
_HEADER = "// Runs a folder that `delegate web` wrote. Its types are in delegate.d.ts.\n"
# What joining the modules strips: imports, exports between them, and JSDoc.
_INTERNAL = re.compile(r"^import [^;]+;\n+|^export (?!\{)|/\*\*.*?\*/\s*", re.MULTILINE | re.DOTALL)


def site_files(
    traces: Mapping[str, Trace], page: Data, caps: Caps | None = None
) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content, the manifest last. `page` is what index.html shows."""
    weights = Weights()
    manifest: Data = {"format": _FORMAT, "version": _VERSION, "tiers": [], "weights": []}
    for tier in _tiers(traces, caps or Caps(), weights):
        content = _json(tier.data)
        plan = _entry("plan-{}.json", content)
        manifest["tiers"].append({"features": tier.features, "plan": plan})
        yield plan["file"], content
    for content in weights.chunks():
        chunk = _entry("weights-{}.bin", content)
        manifest["weights"].append(chunk)
        yield chunk["file"], content
    fixed = {
        "delegate.js": player().encode(),
        "delegate.d.ts": (_HERE / "player" / "api.d.ts").read_bytes(),
        "index.html": (_HERE / "index.html").read_bytes(),
    }
    yield from fixed.items()
    manifest["others"] = [_entry(name, content) for name, content in fixed.items()]
    yield MANIFEST, _json(manifest | {"page": page})


def player() -> str:
    """The player's modules as one, in which only `export { ... }` stays an export."""
    texts = [(_HERE / "player" / f"{name}.js").read_text(encoding="utf-8") for name in _MODULES]
    return "\n".join([_HEADER, *(_INTERNAL.sub("", text) for text in texts)])


def files_as_written(folder: Path) -> set[str]:
    """The files in `folder` that an earlier build wrote, less any page or player edited since."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != _FORMAT:
            return set()
        named = [*manifest["weights"], *(tier["plan"] for tier in manifest["tiers"])]
        hashes = {entry["file"]: entry["sha256"] for entry in manifest["others"]}
        others = [path for path in folder.iterdir() if path.name in hashes]
        intact = [path.name for path in others if _sha256(path.read_bytes()) == hashes[path.name]]
        return {MANIFEST, *intact, *(entry["file"] for entry in named)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return set()


def _tiers(traces: Mapping[str, Trace], caps: Caps, weights: Weights) -> Iterator[Tier]:
    """A tier that uses f16, if the program has a use for it, and then the standard tier."""
    richer = Tier(traces, replace(caps, f16=True), weights)
    if richer.features:
        yield richer
    yield Tier(traces, caps, weights)


def _entry(pattern: str, content: bytes) -> Data:
    """A file's manifest entry. The hash in its name keeps caches from mixing two builds."""
    digest = _sha256(content)
    return {"file": pattern.format(digest[:16]), "bytes": len(content), "sha256": digest}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json(data: Data) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()
