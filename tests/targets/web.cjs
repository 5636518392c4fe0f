// Runs models on onnxruntime-web's WebAssembly back end: one JSON request a line, one answer a line.
const { createInterface } = require("node:readline");
const ort = require("onnxruntime-web");

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array,
  float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};

function decode({ type, dims, data }) {
  const bytes = Uint8Array.from(Buffer.from(data, "base64")); // a copy, so that it is aligned
  return new ort.Tensor(type, new ARRAYS[type](bytes.buffer), dims);
}

function encode({ type, dims, data }) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  return { type, dims, data: bytes.toString("base64") };
}

async function run({ model, feeds, graphOptimizationLevel }) {
  const options = { executionProviders: ["wasm"], logSeverityLevel: 4, graphOptimizationLevel };
  const session = await ort.InferenceSession.create(Buffer.from(model, "base64"), options);
  const runs = [];
  for (const feed of feeds) {
    const inputs = Object.entries(feed).map(([name, tensor]) => [name, decode(tensor)]);
    const outputs = await session.run(Object.fromEntries(inputs));
    runs.push(session.outputNames.map((name) => encode(outputs[name])));
  }
  await session.release();
  return { runs };
}

async function serve() {
  ort.env.wasm.numThreads = 1;
  for await (const line of createInterface({ input: process.stdin })) {
    const answer = await run(JSON.parse(line)).catch((error) => ({ error: String(error) }));
    process.stdout.write(JSON.stringify(answer) + "\n");
  }
}

serve();
