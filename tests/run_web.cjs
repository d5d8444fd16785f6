// Runs the jobs on standard input in onnxruntime-web's WebAssembly backend, and prints their outputs as JSON.
const fs = require("fs");
const ort = require("onnxruntime-web");

async function run({ model, feeds }) {
  const session = await ort.InferenceSession.create(fs.readFileSync(model));
  const tensors = {};
  for (const [name, [type, data, dims]] of Object.entries(feeds)) {
    tensors[name] = new ort.Tensor(type, data, dims);
  }
  const outputs = await session.run(tensors);
  return session.outputNames.map((name) => [Array.from(outputs[name].data), outputs[name].dims]);
}

(async () => {
  ort.env.wasm.numThreads = 1;
  const results = [];
  for (const job of JSON.parse(fs.readFileSync(0, "utf8"))) {
    results.push(await run(job));
  }
  console.log(JSON.stringify(results));
})();
