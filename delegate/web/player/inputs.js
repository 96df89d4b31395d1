import { DTYPES, decode, encode, lengthOf, wrapped } from "./dtypes.js";
import { InputError } from "./errors.js";
import { parseNumber } from "./numbers.js";

/** @param {unknown} x */
const isNumber = (x) => typeof x === "number" || typeof x === "bigint" || typeof x === "boolean";

/** Checks and copies the caller's values. @type {(wanted: InputData[], given: any) => Stored[]} */
export function readInputs(wanted, given) {
  const names = wanted.map(({ name }) => name);
  if (!Array.isArray(given)) {
    if (typeof given !== "object" || !given || ArrayBuffer.isView(given)) {
      throw new InputError("inputs must be an array, or an object that has them by name");
    }
    const keys = Object.keys(given);
    if (keys.length !== names.length || !names.every((name) => keys.includes(name))) {
      throw new InputError(`expected the inputs [${names.join(", ")}], got [${keys.join(", ")}]`);
    }
    given = names.map((name) => given[name]);
  }
  const labels = names.map((name) => `input '${name}'`);
  if (given.length !== names.length) {
    const expected = `${names.length} inputs (${labels.join(", ")})`;
    throw new InputError(`expected ${expected}, got ${given.length}`);
  }
  return wanted.map((input, at) => {
    if ("dtype" in input) return readTensor(given[at], input.dtype, input.rank, labels[at]);
    checkFixed(
      given[at],
      "fixed" in input ? input.fixed : parseNumber(input.fixedNumber),
      labels[at],
    );
    return readTensor(0, "bool", 0, "");
  });
}

/** @type {(value: any, dtype: DType, rank: number | null, label: string) => Stored} */
function readTensor(value, dtype, rank, label) {
  const { data, shape } = isNumber(value) ? { data: [value], shape: [] } : (value ?? {});
  const isList = Array.isArray(data) || (ArrayBuffer.isView(data) && "length" in data);
  if (!isList || !Array.isArray(shape) || ![...shape].every((n) => Number.isInteger(n) && n >= 0)) {
    throw new InputError(`${label} must be { data, shape }: an array of ${dtype}, and its sizes`);
  }
  const [length, sizes] = [lengthOf(dtype, shape), `[${shape.join(", ")}]`];
  if (rank === null ? length !== 1 : shape.length !== rank) {
    const rule = rank === null ? "be one number" : `have ${rank} dims`;
    throw new InputError(`${label} must ${rule}, but its shape is ${sizes}`);
  }
  if (data.length !== length) {
    throw new InputError(
      `${label} has ${data.length} values, but ${dtype}${sizes} takes ${length}`,
    );
  }
  return { dtype, data: converted(data, dtype, label), shape: [...shape] };
}

/** @type {(data: any, dtype: DType, label: string) => Stored["data"]} */
function converted(data, dtype, label) {
  const { Array, bits, mantissa } = DTYPES[dtype];
  if (data instanceof Array && mantissa) {
    throw new InputError(`${label} takes ${dtype} values in a Float32Array, not their bits`);
  }
  if (data instanceof Array && dtype !== "bool") return new Array(data);
  const stored = new Array(data.length);
  for (let at = 0; at < data.length; at++) {
    const x = data[at];
    const isWhole = () => typeof x !== "number" || Number.isInteger(x);
    let fits = isNumber(x) && (!bits || (isWhole() && wrapped(dtype, BigInt(x)) == x));
    if (fits) stored[at] = encode(dtype, x);
    // Rounding is what the caller asked for; overflowing is not.
    fits &&= !Number.isFinite(Number(x)) || Number.isFinite(Number(decode(dtype, stored[at])));
    if (!fits) throw new InputError(`${label} holds ${String(x)}, which is no ${dtype}`);
  }
  return stored;
}

/** @type {(value: any, fixed: Value | string | null, label: string) => void} */
function checkFixed(value, fixed, label) {
  const plain = value?.data?.length === 1 ? value.data[0] : (value ?? null);
  if (Object.is(plain, fixed) || (isNumber(plain) && isNumber(fixed) && plain == fixed)) return;
  throw new InputError(`${label} was fixed to ${fixed} at export, but it is ${String(plain)}`);
}
