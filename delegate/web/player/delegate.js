import {
  DelegateError,
  DeviceError,
  FormatError,
  InputError,
  UnsupportedError,
  reasonOf,
} from "./errors.js";
import { fetchFile, fetchManifest } from "./files.js";
import { Gpu, findAdapter } from "./gpu.js";
import { readInputs } from "./inputs.js";
import { Routine } from "./routine.js";

const PARALLEL_DOWNLOADS = 3;

class Program {
  #gpu;
  #initial;
  #routines;
  #closed = false;
  /** @type {Promise<unknown>} */
  #turn = Promise.resolve();

  /**
   * @param {Gpu} gpu @param {Map<number, Uint8Array>} initial
   * @param {GPUAdapter} adapter @param {string[]} features
   */
  constructor(gpu, initial, { info }, features) {
    this.#gpu = gpu;
    this.#initial = initial;
    this.#routines = new Map(gpu.plan.methods.map((data) => [data.name, new Routine(gpu, data)]));
    this.methods = [...this.#routines.keys()];
    this.features = features;
    const names = [info?.vendor, info?.architecture, info?.description];
    this.adapter = names.filter(Boolean).join(" ") || "unnamed";
  }

  /** @param {unknown} inputs @returns {Promise<any>} */
  async run(inputs, method = "forward") {
    this.#checkOpen();
    const routine = this.#routines.get(method);
    if (!routine) {
      throw new InputError(`there is no method '${method}'; there are ${this.methods.join(", ")}`);
    }
    const stored = readInputs(routine.data.inputs, inputs);
    return this.#inTurn(() => routine.run(stored));
  }

  async reset() {
    this.#checkOpen();
    const { device, plan, blocks } = this.#gpu;
    const resetStates = () => {
      const encoder = device.createCommandEncoder();
      plan.blocks.forEach(({ kind }, at) => {
        const initial = this.#initial.get(at);
        if (initial) blocks[at].write(initial);
        else if (kind === "state")
          blocks[at].pieces().forEach(({ buffer }) => encoder.clearBuffer(buffer));
      });
      device.queue.submit([encoder.finish()]);
    };
    await this.#inTurn(() => this.#gpu.guarded("reset the state", resetStates));
  }

  async close() {
    this.#closed = true;
    await this.#inTurn(() => this.#gpu.device.destroy());
  }

  #checkOpen() {
    if (this.#closed) throw new DelegateError("the program is closed");
  }

  /** @param {() => unknown} work */
  #inTurn(work) {
    const result = this.#turn.then(work);
    this.#turn = result.catch(() => {});
    return result;
  }
}

/**
 * Writes each chunk into its blocks as it arrives, and returns the states' initial bytes.
 * @param {Gpu} gpu @param {FileEntry[]} chunks
 * @param {(chunk: FileEntry) => Promise<Uint8Array>} download
 */
async function uploadWeights(gpu, chunks, download) {
  /** @type {Map<number, Uint8Array>} */
  const initial = new Map();
  /** @type {Promise<Uint8Array>[]} */
  const arriving = [];
  let [requested, start] = [0, 0];
  for (const chunk of chunks) {
    while (arriving.length < PARALLEL_DOWNLOADS && requested < chunks.length) {
      arriving.push(download(chunks[requested++]));
      arriving.at(-1)?.catch(() => {}); // it is reported when its turn comes
    }
    const content = await arriving.splice(0, 1)[0];
    await gpu.guarded("upload the weights", () => {
      gpu.plan.blocks.forEach(({ kind, bytes, offset }, at) => {
        if (offset === null || offset >= start + chunk.bytes || offset + bytes <= start) return;
        const from = Math.max(offset, start);
        const piece = content.subarray(from - start, offset + bytes - start);
        gpu.blocks[at].write(piece, from - offset);
        if (kind !== "state") return;
        if (from === offset) initial.set(at, new Uint8Array(bytes));
        initial.get(at)?.set(piece, from - offset);
      });
      return gpu.device.queue.onSubmittedWorkDone();
    });
    start += chunk.bytes;
  }
  return initial;
}

/** @type {typeof import("./api.js").load} */
async function load(address, { onProgress, portable } = {}) {
  const adapter = await findAdapter();
  const folder = new URL(address, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  const { tiers, weights } = await fetchManifest(folder);
  const has = (/** @type {string} */ feature) => !portable && adapter.features.has(feature);
  const [{ features, plan: planFile }] = tiers.filter((tier) => tier.features.every(has));
  const total = weights.reduce((sum, { bytes }) => sum + bytes, planFile.bytes);
  const downloads = new AbortController();
  let loaded = 0;
  const download = (/** @type {FileEntry} */ entry) =>
    fetchFile(folder, entry, downloads.signal, (bytes) => onProgress?.((loaded += bytes), total));
  const plan = JSON.parse(new TextDecoder().decode(await download(planFile)));
  const device = await adapter.requestDevice({ requiredFeatures: features }).catch((error) => {
    throw new DeviceError(`could not open the device: ${reasonOf(error)}`);
  });
  try {
    const gpu = new Gpu(device, plan);
    const initial = await uploadWeights(gpu, weights, download);
    for (const batch of gpu.plan.setup) {
      await new Routine(gpu, batch).run([]);
      for (const block of batch.frees) gpu.blocks[block].free();
    }
    await gpu.guarded("allocate memory", () => gpu.blocks.map((block) => block.pieces()));
    return new Program(gpu, initial, adapter, features);
  } catch (error) {
    downloads.abort();
    device.destroy();
    throw error;
  }
}

export { load, DelegateError, DeviceError, FormatError, InputError, UnsupportedError };
