export type DType =
  | "bool"
  | "uint8"
  | "int8"
  | "int16"
  | "int32"
  | "int64"
  | "float16"
  | "bfloat16"
  | "float32"
  | "float64"
  | "complex64"
  | "complex128";

/** A row-major tensor. Its elements are converted, unless that would change their meaning. */
export interface TensorInput {
  data: ArrayLike<number | bigint | boolean>;
  shape: readonly number[];
}

export type Input = TensorInput | number | bigint | boolean | string | null;

/**
 * bool is a Uint8Array, int64 a BigInt64Array, and float16 and bfloat16 are a Float32Array.
 * A complex element takes two places: its real part, then its imaginary part.
 */
export interface Tensor {
  data:
    Float32Array | Float64Array | BigInt64Array | Int32Array | Int16Array | Int8Array | Uint8Array;
  shape: number[];
  dtype: DType;
}

/** An integer is a bigint only if a number cannot hold it. */
export type Output = Tensor | number | bigint | boolean | string | null | Output[];

export interface LoadOptions {
  /** Called as the plan and the weights arrive. */
  onProgress?: (loadedBytes: number, totalBytes: number) => void;
  /** Use no optional feature, even if the browser has it. */
  portable?: boolean;
}

export interface Program {
  readonly methods: string[];
  /** What the browser says of the GPU. */
  readonly adapter: string;
  /** The optional WebGPU features that are in use. */
  readonly features: string[];
  /**
   * Calls a method, by default "forward", on its flat inputs. They are copied at once, and calls
   * take turns. Name `T` if the outputs are not all tensors.
   */
  run<T extends Output[] = Tensor[]>(
    inputs: readonly Input[] | Record<string, Input>,
    method?: string,
  ): Promise<T>;
  /** Sets every mutable buffer back to its initial value. */
  reset(): Promise<void>;
  /** Frees the GPU memory, once the calls that were already made have ended. */
  close(): Promise<void>;
}

/** Loads a folder that `delegate web` wrote. Its address may be relative to the page. */
export function load(folder: string | URL, options?: LoadOptions): Promise<Program>;

/** The base of every error that the player throws. */
export class DelegateError extends Error {}
/** The folder is missing, damaged, or of another version. */
export class FormatError extends DelegateError {}
/** The caller's values do not fit the program. */
export class InputError extends DelegateError {}
/** A size cannot run in a browser. */
export class UnsupportedError extends DelegateError {}
/** There is no WebGPU, or the GPU failed. */
export class DeviceError extends DelegateError {}
