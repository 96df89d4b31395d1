import { decode, roundEven } from "./dtypes.js";
import { InputError, reasonOf } from "./errors.js";

/** Applies to bigints if both are, else to floats. @param {(a: any, b: any) => Value} apply */
const arithmetic = (apply) => (/** @type {Value} */ a, /** @type {Value} */ b) =>
  typeof a === typeof b ? apply(a, b) : apply(Number(a), Number(b));

/** Whether rounding toward zero differs from flooring. @type {(a: any, b: any) => boolean} */
const floorsLower = (a, b) => a % b != 0 && a % b < 0 !== b < 0;

/** @type {Record<string, (...operands: any[]) => Value>} */
export const OPERATORS = {
  add: arithmetic((a, b) => a + b),
  sub: arithmetic((a, b) => a - b),
  mul: arithmetic((a, b) => a * b),
  // Division by zero gives 0, so that the check which refuses the call can still be evaluated.
  floordiv: arithmetic((a, b) => {
    if (b == 0) return 0n;
    if (typeof a === "bigint") return a / b - BigInt(floorsLower(a, b));
    return Math.round((a - (a % b)) / b) - Number(floorsLower(a, b));
  }),
  mod: arithmetic((a, b) => (b == 0 ? 0n : floorsLower(a, b) ? (a % b) + b : a % b)),
  truediv: arithmetic((a, b) => {
    if (b == 0) return 0;
    if (typeof a === "number" || a == 0) return Number(a) / Number(b);
    return Number((a << 192n) / b) / 2 ** 192; // rounds once, even past 53 bits
  }),
  pow(a, b) {
    const [x, y] = [Number(a), Number(b)];
    const power = x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y;
    if (Number.isFinite(power) || ![x, y].every(Number.isFinite)) return power;
    throw new RangeError(`${a} to the power of ${b} has no finite value`);
  },
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  select: (condition, a, b) => (condition ? a : b),
  eq: (a, b) => BigInt(a == b),
  lt: (a, b) => BigInt(a < b),
  le: (a, b) => BigInt(a <= b),
  and: (a, b) => a && b,
  not: (a) => BigInt(!a),
  float: Number,
  trunc: (a) => BigInt(typeof a === "bigint" ? a : Math.trunc(a)),
  floor: (a) => BigInt(typeof a === "bigint" ? a : Math.floor(a)),
  ceil: (a) => BigInt(typeof a === "bigint" ? a : Math.ceil(a)),
  round: (a) => BigInt(typeof a === "bigint" ? a : roundEven(a)),
};

/** @type {(text: string) => Value} */
export const parseNumber = (text) => (/^-?\d+$/.test(text) ? BigInt(text) : Number(text));

/**
 * A function from a call's inputs to the value of each row.
 * @param {RoutineData["numbers"]} rows
 */
export function evaluator(rows) {
  const constants = rows.map((row) => (typeof row === "string" ? parseNumber(row) : 0n));
  const steps = rows.flatMap((row, at) =>
    typeof row === "string" ? [] : [{ at, op: row[0], operands: row.slice(1).map(Number) }],
  );
  return (/** @type {Stored[]} */ inputs) => {
    /** @type {typeof OPERATORS} */
    const operators = {
      ...OPERATORS,
      seed: () => BigInt(Math.floor(Math.random() * 2 ** 31)),
      size: (input, dim) => BigInt(inputs[input].shape[dim]),
      element: (input, offset) => decode(inputs[input].dtype, inputs[input].data[offset] ?? 0),
    };
    const values = constants.slice();
    try {
      for (const { at, op, operands } of steps) {
        values[at] = operators[op](...operands.map((row) => values[row]));
      }
    } catch (error) {
      throw new InputError(`a size cannot be computed from these inputs: ${reasonOf(error)}`);
    }
    return values;
  };
}
