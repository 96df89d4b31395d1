import { DTYPES, decode, lengthOf, wordOf } from "./dtypes.js";
import { InputError, UnsupportedError } from "./errors.js";
import { SizedBuffer, FAILURE_BYTES, Gpu, roundUp } from "./gpu.js";
import { evaluator } from "./numbers.js";

const MOST_GROUPS_PER_AXIS = 65535;
const UNIFORM_ALIGNMENT = 256;

/** A method, or a part of the work at load: one submit. */
export class Routine {
  /** @type {Map<DispatchData, {group: GPUBindGroup, generation: number}>} */
  #bound = new Map();

  /** @param {Gpu} gpu @param {RoutineData} data */
  constructor(gpu, data) {
    this.gpu = gpu;
    this.data = data;
    this.evaluate = evaluator(data.numbers);
    this.offsets = [0]; // where each list of parameters starts, and then where the last ends
    data.parameters.forEach(({ length }, at) => {
      this.offsets.push(this.offsets[at] + roundUp(4 * length, UNIFORM_ALIGNMENT));
    });
  }

  /** @param {Stored[]} inputs */
  async run(inputs) {
    const { gpu, data } = this;
    const values = this.evaluate(inputs);
    for (const { holds, error, message } of data.checks) {
      if (values[holds]) continue;
      const text = message.map((piece) => (typeof piece === "string" ? piece : values[piece]));
      throw new (error === "InputError" ? InputError : UnsupportedError)(text.join(""));
    }
    const running = data.dispatches.filter(({ groups }) => values[groups] > 0);
    await gpu.compile(running.map(({ shader }) => shader));
    const sizesOf = (/** @type {Row[]} */ shape) => shape.map((row) => Number(values[row]));
    /** @type {[SizedBuffer, number][]} */
    const wanted = data.outputs
      .filter((output) => "dtype" in output)
      .map(({ block, dtype, shape }) => [
        gpu.blocks[block],
        lengthOf(dtype, sizesOf(shape)) * DTYPES[dtype].Array.BYTES_PER_ELEMENT,
      ]);
    const [flag, ...contents] = await gpu.guarded("run the model", () => {
      this.#upload(inputs, values, running);
      return gpu.submit(this.#record(values), [[gpu.failure, FAILURE_BYTES], ...wanted]);
    });
    const code = new Uint32Array(flag)[2];
    if (code) {
      const advice = data.hasState ? "; the state may have changed, so call reset()" : "";
      const culprit = String(new BigInt64Array(flag)[0]);
      throw new InputError(gpu.plan.failures[code - 1].replaceAll("{}", culprit) + advice);
    }
    /** @type {(output: OutputData) => Output} */
    const result = (output) => {
      if ("fixed" in output) return output.fixed;
      if ("items" in output) return output.items.map(result);
      if ("number" in output) {
        const value = values[output.number];
        if (output.isTruth) return Boolean(value);
        return Number.isSafeInteger(Number(value)) ? Number(value) : value;
      }
      const { dtype, shape } = output;
      const stored = new DTYPES[dtype].Array(contents.shift());
      const widened = () =>
        Float32Array.from(stored, (/** @type {number} */ x) => Number(decode(dtype, x)));
      return { data: DTYPES[dtype].mantissa ? widened() : stored, shape: sizesOf(shape), dtype };
    };
    return data.outputs.map(result);
  }

  /** @param {Stored[]} inputs @param {Value[]} values @param {DispatchData[]} running */
  #upload(inputs, values, running) {
    const { gpu, data, offsets } = this;
    for (const [block, bytes] of data.needs) gpu.blocks[block].reserve(Number(values[bytes]));
    data.inputs.forEach(
      ({ block }, at) => block === null || gpu.blocks[block].write(inputs[at].data),
    );
    const image = new Uint32Array(offsets[offsets.length - 1] / 4);
    for (const list of new Set(running.map(({ parameters }) => parameters))) {
      data.parameters[list].forEach((word, at) => {
        const [row, dtype, position] = Array.isArray(word) ? word : [word, undefined, 0];
        image[offsets[list] / 4 + at] = wordOf(values[row], dtype ?? "int32", position);
      });
    }
    gpu.parameters.reserve(image.byteLength);
    gpu.parameters.write(image);
  }

  /** @param {Value[]} values */
  *#unrolled(values) {
    const { dispatches, loops = [] } = this.data;
    let done = 0;
    for (const { start, stop, count } of loops) {
      yield* dispatches.slice(done, start);
      for (let i = 0; i < values[count]; i++) yield* dispatches.slice(start, stop);
      done = stop;
    }
    yield* dispatches.slice(done);
  }

  /** @param {Value[]} values */
  #record(values) {
    const { gpu } = this;
    const encoder = gpu.device.createCommandEncoder();
    encoder.clearBuffer(gpu.failure.buffer(0));
    const pass = encoder.beginComputePass();
    for (const dispatch of this.#unrolled(values)) {
      const groups = Number(values[dispatch.groups]);
      if (groups <= 0) continue;
      const rows = Math.ceil(groups / MOST_GROUPS_PER_AXIS);
      pass.setPipeline(gpu.pipelines[dispatch.shader]);
      pass.setBindGroup(0, this.#bindGroup(dispatch));
      pass.dispatchWorkgroups(Math.ceil(groups / rows), rows);
    }
    pass.end();
    return encoder;
  }

  /** @param {DispatchData} dispatch */
  #bindGroup(dispatch) {
    const { gpu, offsets } = this;
    const known = this.#bound.get(dispatch);
    if (known?.generation === gpu.generation) return known.group;
    const { shader, buffers, parameters } = dispatch;
    const [offset, end] = offsets.slice(parameters);
    const entries = gpu.plan.shaders[shader].bindings.map((type, binding) => {
      if (type === "uniform") {
        return {
          binding,
          resource: { buffer: gpu.parameters.buffer(0), offset, size: end - offset },
        };
      }
      const [block, part] = buffers[binding] ?? [];
      return {
        binding,
        resource: { buffer: (gpu.blocks[block] ?? gpu.failure).buffer(part ?? 0) },
      };
    });
    const layout = gpu.pipelines[shader].getBindGroupLayout(0);
    const group = gpu.device.createBindGroup({ layout, entries });
    this.#bound.set(dispatch, { group, generation: gpu.generation });
    return group;
  }
}
