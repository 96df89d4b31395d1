// The page's end of chromium.py: tensors cross as base64, and errors by name.

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
  complex64: Float32Array,
  complex128: Float64Array,
};

function unpacked(value) {
  if (value?.integer) return BigInt(value.integer);
  if (!value?.dtype) return value;
  const { buffer } = Uint8Array.fromBase64(value.content);
  return { data: new ARRAYS[value.dtype](buffer), shape: value.shape };
}

function packed(value) {
  if (Array.isArray(value)) return value.map(packed);
  if (!value?.dtype) return value;
  const { data, dtype, shape } = value;
  if (!(data instanceof (ARRAYS[dtype] ?? Float32Array))) throw new Error(`${dtype} is misstored`);
  return { dtype, shape, content: new Uint8Array(data.buffer).toBase64() };
}

class Bridge {
  async answer(name, values) {
    try {
      return { result: await this[name](...values) };
    } catch (error) {
      return { error: error.name, message: error.message };
    }
  }

  async load(folder, options) {
    const { load } = await import(new URL(`${folder}delegate.js`, location));
    this.program = await load(folder, options);
  }

  async run(inputs, method) {
    return packed(await this.program.run(inputs.map(unpacked), method));
  }

  reset() {
    return this.program.reset();
  }

  close() {
    return this.program.close();
  }
}
