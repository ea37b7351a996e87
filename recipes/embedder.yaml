# MiniLM for `model.embed` and /v1/embeddings. docs/embeddings.md goes through it.
model:
  hub: Xenova/all-MiniLM-L6-v2
  file: onnx/model.onnx
task: embed
tokenizer: {hub: sentence-transformers/all-MiniLM-L6-v2}

dims:
  batch_size: {min: 1, max: 1024, typical: 32}
  sequence_length: {min: 1, max: 256, typical: 32}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
