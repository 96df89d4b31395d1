import { DeviceError, reasonOf } from "./errors.js";

const PADDING = 64; // the last vector of a tensor may reach past its end
export const FAILURE_BYTES = 16;

/** @type {(n: number, multiple: number) => number} */
export const roundUp = (n, multiple) => Math.ceil(n / multiple) * multiple;

export async function findAdapter() {
  if (!globalThis.navigator?.gpu) {
    const reason =
      globalThis.isSecureContext === false
        ? "WebGPU needs a page that is served over HTTPS or from localhost"
        : "This browser has no WebGPU";
    throw new DeviceError(`${reason}, so the model cannot run here.`);
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (adapter) return adapter;
  throw new DeviceError("WebGPU is turned off in this browser, or has no GPU that it can use.");
}

/** Memory of any size, in buffers that are made when they are first used. */
export class SizedBuffer {
  /** @type {GPUBuffer[]} */
  #buffers = [];

  /** @param {Gpu} gpu @param {number} usage */
  constructor(gpu, usage, bytes = 0) {
    this.gpu = gpu;
    this.usage = usage;
    this.bytes = bytes;
  }

  /** @param {number} part */
  buffer(part) {
    const { device, partBytes } = this.gpu;
    const rest = Math.max(roundUp(this.bytes - part * partBytes, PADDING), PADDING);
    return (this.#buffers[part] ??= device.createBuffer({
      size: Math.min(rest, partBytes),
      usage: this.usage,
    }));
  }

  /** A range's piece in each buffer. It lies at `offset` there, and at `done` in the range. */
  pieces(start = 0, bytes = this.bytes) {
    const { partBytes } = this.gpu;
    const pieces = [];
    for (let done = 0, size = 0; done < bytes; done += size) {
      const offset = (start + done) % partBytes;
      size = Math.min(partBytes - offset, roundUp(bytes - done, 4));
      pieces.push({
        buffer: this.buffer(Math.floor((start + done) / partBytes)),
        offset,
        done,
        size,
      });
    }
    return pieces;
  }

  /** @param {ArrayBufferView} view */
  write({ buffer: source, byteOffset, byteLength }, start = 0) {
    for (const { buffer, offset, done, size } of this.pieces(start, byteLength)) {
      let data = new Uint8Array(source, byteOffset + done, Math.min(size, byteLength - done));
      if (data.length < size) {
        const padded = new Uint8Array(size);
        padded.set(data);
        data = padded;
      }
      this.gpu.device.queue.writeBuffer(buffer, offset, data);
    }
  }

  /** Makes room. Growing loses the contents. @param {number} bytes */
  reserve(bytes) {
    if (bytes <= this.bytes) return;
    const grown = Math.max(bytes, Math.floor(1.5 * this.bytes));
    this.free();
    this.bytes = grown;
  }

  free() {
    const isBound = !(this.usage & GPUBufferUsage.MAP_READ); // staging is only copied to
    if (isBound && this.#buffers.length) this.gpu.generation++;
    this.#buffers.splice(0).forEach((buffer) => buffer.destroy());
    this.bytes = 0;
  }
}

/** A device, with a plan's memory and pipelines. */
export class Gpu {
  generation = 0; // rises when a buffer is replaced, which invalidates bind groups
  /** @type {GPUComputePipeline[]} */
  pipelines = [];
  /** @type {SizedBuffer[]} */
  #staging = [];

  /** @param {GPUDevice} device @param {Plan} plan */
  constructor(device, plan) {
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.device = device;
    this.plan = plan;
    this.partBytes = plan.partBytes;
    this.blocks = plan.blocks.map(
      ({ bytes }) => new SizedBuffer(this, STORAGE | COPY_SRC | COPY_DST, bytes),
    );
    this.parameters = new SizedBuffer(this, UNIFORM | COPY_DST);
    this.failure = new SizedBuffer(this, STORAGE | COPY_SRC | COPY_DST, FAILURE_BYTES);
  }

  /**
   * Runs `work`, and throws if WebGPU objects.
   * @type {<T>(action: string, work: () => T) => Promise<Awaited<T>>}
   */
  async guarded(action, work) {
    const { device } = this;
    device.pushErrorScope("validation");
    device.pushErrorScope("out-of-memory");
    const working = (async () => work())();
    const scopes = [device.popErrorScope(), device.popErrorScope()].map((scope) =>
      scope.catch(reasonOf),
    );
    const [outcome] = await Promise.allSettled([working]);
    const error = (await Promise.all(scopes)).find(Boolean);
    if (!error && outcome.status === "fulfilled") return outcome.value;
    // A buffer that could not be made must not be kept.
    const slots = this.blocks.filter((_, at) => this.plan.blocks[at].kind === "slot");
    for (const block of [...slots, ...this.#staging, this.parameters]) block.free();
    throw new DeviceError(`could not ${action}: ${reasonOf(error ?? Object(outcome).reason)}`);
  }

  /** Compiles those of the shaders that no call has used yet. @param {number[]} shaders */
  async compile(shaders) {
    const { device } = this;
    const missing = [...new Set(shaders.filter((shader) => !this.pipelines[shader]))];
    const compiled = async (/** @type {number} */ shader) => {
      const { code, bindings } = this.plan.shaders[shader];
      const visibility = GPUShaderStage.COMPUTE;
      const entries = bindings.map((type, binding) => ({ binding, visibility, buffer: { type } }));
      const bindGroupLayouts = [device.createBindGroupLayout({ entries })];
      this.pipelines[shader] = await device.createComputePipelineAsync({
        layout: device.createPipelineLayout({ bindGroupLayouts }),
        compute: { module: device.createShaderModule({ code }), entryPoint: "main" },
      });
    };
    if (missing.length)
      await this.guarded("compile a shader", () => Promise.all(missing.map(compiled)));
  }

  /**
   * Submits, and reads back the start of some blocks.
   * @param {GPUCommandEncoder} encoder @param {[SizedBuffer, number][]} wanted
   */
  submit(encoder, wanted) {
    const staged = wanted.map(([block, bytes], at) => {
      const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
      const staging = (this.#staging[at] ??= new SizedBuffer(this, usage));
      staging.reserve(bytes);
      const pieces = staging.pieces(0, bytes);
      pieces.forEach(({ buffer, size }, part) => {
        encoder.copyBufferToBuffer(block.buffer(part), 0, buffer, 0, size);
      });
      return { pieces, content: new Uint8Array(bytes) };
    });
    this.device.queue.submit([encoder.finish()]);
    const reads = staged.map(async ({ pieces, content }) => {
      for (const { buffer, done, size } of pieces) {
        await buffer.mapAsync(GPUMapMode.READ, 0, size);
        content.set(
          new Uint8Array(buffer.getMappedRange(0, size)).subarray(0, content.length - done),
          done,
        );
        buffer.unmap();
      }
      return content.buffer;
    });
    return Promise.all(reads);
  }
}
