/** @type {Record<DType, {Array: any, bits?: number, mantissa?: number, lanes?: number}>} */
export const DTYPES = {
  bool: { Array: Uint8Array, bits: 1 },
  uint8: { Array: Uint8Array, bits: 8 },
  int8: { Array: Int8Array, bits: 8 },
  int16: { Array: Int16Array, bits: 16 },
  int32: { Array: Int32Array, bits: 32 },
  int64: { Array: BigInt64Array, bits: 64 },
  float16: { Array: Uint16Array, mantissa: 10 },
  bfloat16: { Array: Uint16Array, mantissa: 7 },
  float32: { Array: Float32Array },
  float64: { Array: Float64Array },
  complex64: { Array: Float32Array, lanes: 2 },
  complex128: { Array: Float64Array, lanes: 2 },
};

/** The length of a tensor's array. @type {(dtype: DType, shape: number[]) => number} */
export const lengthOf = (dtype, shape) => shape.reduce((a, b) => a * b, DTYPES[dtype].lanes ?? 1);

/** Rounds to the nearest integer, ties to even. @param {number} x */
export const roundEven = (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));

/** The bits of the nearest 16-bit float. @type {(x: number, mantissa: number) => number} */
function halfBits(x, mantissa) {
  if (Number.isNaN(x)) return 0x7fff;
  const lowest = 2 - 2 ** (14 - mantissa);
  const exponent = Math.min(Math.max(Math.floor(Math.log2(Math.abs(x))), lowest), 128);
  const bits =
    ((exponent - lowest) << mantissa) + roundEven(Math.abs(x) / 2 ** (exponent - mantissa));
  return Math.min(bits, 0x8000 - (1 << mantissa)) | (x < 0 || Object.is(x, -0) ? 0x8000 : 0);
}

/** What a dtype's array holds for a value. @type {(dtype: DType, value: Value) => Value} */
export function encode(dtype, value) {
  const { mantissa } = DTYPES[dtype];
  if (mantissa) return halfBits(Number(value), mantissa);
  return dtype === "int64" ? BigInt(value) : Number(value);
}

/** The value of what a dtype's array holds. @type {(dtype: DType, stored: Value) => Value} */
export function decode(dtype, stored) {
  const { mantissa, bits } = DTYPES[dtype];
  if (!mantissa) return bits ? BigInt(stored) : stored;
  const [word, one, bias] = [Number(stored), 1 << mantissa, 2 ** (14 - mantissa) - 1];
  const [exponent, fraction] = [(word & 0x7fff) >> mantissa, word % one];
  let size = (exponent ? one + fraction : fraction) * 2 ** ((exponent || 1) - bias - mantissa);
  if (exponent > 2 * bias) size = fraction ? NaN : Infinity;
  return word & 0x8000 ? -size : size;
}

/** A whole number, wrapped to an integer dtype. @type {(dtype: DType, whole: bigint) => bigint} */
export function wrapped(dtype, whole) {
  const wrap = dtype.startsWith("int") ? BigInt.asIntN : BigInt.asUintN;
  return wrap(DTYPES[dtype].bits ?? 64, whole);
}

/** A word of a value, as WGSL has it. @type {(value: Value, dtype: DType, at: number) => number} */
export function wordOf(value, dtype, at) {
  const { Array, bits, mantissa } = DTYPES[dtype];
  if (dtype === "bool") return Number(value != 0);
  if (bits) {
    if (typeof value === "number") value = Number.isFinite(value) ? Math.trunc(value) : 0;
    return Number(BigInt.asUintN(32, wrapped(dtype, BigInt(value)) >> BigInt(32 * at)));
  }
  const rounded = decode(dtype, encode(dtype, value));
  return new Uint32Array((mantissa ? Float32Array : Array).of(rounded, 0).buffer)[at];
}
