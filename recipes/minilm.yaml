# A sentence encoder with 6 layers. `make model` builds this one unless RECIPE names another.
model:
  hub: Xenova/all-MiniLM-L6-v2
  file: onnx/model.onnx

dims:
  batch_size: {min: 1, max: 64, typical: 1}
  sequence_length: {min: 1, max: 512, typical: 128}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
