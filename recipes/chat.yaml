# SmolLM2 for `model.generate` and OpenAI's routes. docs/generation.md goes through it.
model: ../models/smollm2.onnx
task: generate
tokenizer: {hub: HuggingFaceTB/SmolLM2-135M-Instruct}

dims:
  batch: {min: 1, max: 256}
  past: {min: 0, max: 8191, typical: 512}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
