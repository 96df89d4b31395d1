"""WGSL that reads and writes the elements of a storage, whatever their size and however many
buffers hold them."""

from __future__ import annotations

from dataclasses import dataclass

from delegate.compiler.ir.expressions import Storage
from delegate.ops.ir.kernel import wgsl_type
from delegate.schema.dtypes import DType
from delegate.shaders.render import render

# From the element's bits in the low end of `w`, and back from the value `v`.
_CODECS = {
    DType.BOOL: ("(w & 255u) != 0u", "u32(v)"),
    DType.UINT4: ("i32(w & 15u)", "u32(v) & 15u"),
    DType.UINT8: ("i32(w & 255u)", "u32(v) & 255u"),
    DType.INT8: ("bitcast<i32>(w << 24u) >> 24u", "u32(v) & 255u"),
    DType.INT16: ("bitcast<i32>(w << 16u) >> 16u", "u32(v) & 65535u"),
    DType.INT32: ("bitcast<i32>(w)", "bitcast<u32>(v)"),
    DType.FLOAT16: ("unpack2x16float(w).x", "pack2x16float(vec2f(v, 0.0))"),
    DType.BFLOAT16: ("bitcast<f32>(w << 16u)", "bfloat16_bits(v)"),
    DType.FLOAT32: ("bitcast<f32>(w)", "bitcast<u32>(v)"),
    DType.COMPLEX64: ("bitcast<vec2f>(w)", "bitcast<vec2u>(v)"),
}


@dataclass
class Binding:
    """One storage in one shader: `get_N(i)` and `put_N(i, v)`, and for four elements
    `unpack4_N(fetch_N(i / 4))` and `put4_N(i / 4, v)`."""

    storage: Storage
    element: DType
    number: int
    writable: bool
    readable: bool = False
    scalar: bool = False
    vector: bool = False
    packed: bool = False  # float16 that is also read eight at a time, by `fetch8_N(i / 8)`
    update: str | None = None

    def declarations(self, first: int, parts: int, part_bytes: int) -> str:
        bits = self.element.bits
        # Neighbours share a word, so another thread may be writing it.
        atomic = self.writable and (self.update is not None or (self.scalar and bits < 32))
        lanes = 8 if self.packed else 4 if self.vector else 1
        words = 1 if atomic else max(1, bits * lanes // 32)
        decode, encode = _CODECS.get(self.element, ("w", "v"))
        return render(
            "parts/binding",
            n=self.number,
            first=first,
            parts=parts,
            per_part=part_bytes // (4 * words),
            words=words,
            bits=bits,
            half=self.element is DType.FLOAT16,
            T=wgsl_type(self.element),
            decode=decode,
            encode=encode,
            atomic=atomic,
            writable=self.writable,
            readable=self.readable,
            packed=self.packed,
            scalar=self.scalar,
            vector=self.vector,
            update=self.update,
        )
