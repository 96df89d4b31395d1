// What `delegate web` writes, and the types that the player's modules share.

type DType = import("./api.js").DType;
type Output = import("./api.js").Output;
type LoadOptions = import("./api.js").LoadOptions;

/** An integer is a bigint and a float is a number, so that both behave as they do in Python. */
type Value = bigint | number;

/** An input once it is checked: its elements as the GPU stores them. */
interface Stored {
  dtype: DType;
  data: ArrayBufferView & ArrayLike<Value>;
  shape: number[];
}

/** delegate.json */
interface Manifest {
  format: "delegate-web";
  version: number;
  /** The tiers, those with the most features first. The last needs none. */
  tiers: { features: GPUFeatureName[]; plan: FileEntry }[];
  /** The weight chunks. A block's offset is into their concatenation. */
  weights: FileEntry[];
}

interface FileEntry {
  file: string;
  bytes: number;
  sha256: string;
}

/** plan-*.json */
interface Plan {
  /** The largest buffer. A larger block spans several. */
  partBytes: number;
  shaders: ShaderData[];
  /** For each failure code from 1 on, a message with {} for the value at fault. */
  failures: string[];
  /** A slot holds the tensors of a call, and grows. With no offset, a block starts as zeros. */
  blocks: { kind: "slot" | "state" | "fixed"; bytes: number; offset: number | null }[];
  /** These run once, at load. After each, the blocks in `frees` are no longer needed. */
  setup: (RoutineData & { frees: number[] })[];
  methods: (RoutineData & { name: string })[];
}

interface ShaderData {
  code: string;
  /** A dispatch's buffers, then its parameters if it has any, then perhaps the failure flag. */
  bindings: GPUBufferBindingType[];
}

/** A position in a routine's `numbers`. */
type Row = number;

/** The low bits of a number, or the word at a position once the number has a dtype. */
type Word = Row | [Row, DType, number];

interface RoutineData {
  inputs: InputData[];
  /** Each is a constant, or an operator on earlier rows. */
  numbers: (string | [string, ...Row[]])[];
  checks: { holds: Row; error: "InputError" | "UnsupportedError"; message: (string | Row)[] }[];
  /** A block, and the bytes that it must hold. */
  needs: [number, Row][];
  parameters: Word[][];
  dispatches: DispatchData[];
  /** In order, the ranges of `dispatches` that run several times. Version 1 has none. */
  loops?: { start: number; stop: number; count: Row }[];
  outputs: OutputData[];
  hasState?: boolean;
}

interface DispatchData {
  shader: number;
  /** 0 if this call takes another route. */
  groups: Row;
  /** A block and a part of it. */
  buffers: [number, number][];
  parameters: number;
}

/** A plain number has no rank. An input has no block unless the GPU reads it. */
type InputData = { name: string; block: number | null } & (
  { dtype: DType; rank: number | null } | { fixed: string | null } | { fixedNumber: string }
);

type TensorData = { dtype: DType; shape: Row[]; block: number };

type OutputData =
  | TensorData
  | { number: Row; isTruth: boolean }
  | { fixed: string | boolean | null }
  | { items: OutputData[] };

// TypeScript's DOM library has WebGPU's types, but not its constants.
declare const GPUBufferUsage: Record<
  "MAP_READ" | "COPY_SRC" | "COPY_DST" | "UNIFORM" | "STORAGE",
  number
>;
declare const GPUShaderStage: { COMPUTE: number };
declare const GPUMapMode: { READ: number };
