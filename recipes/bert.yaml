# BERT-base. `make model RECIPE=recipes/bert.yaml` exports the model if it is missing.
model: ../models/bert.onnx

dims:
  batch: {min: 1, max: 64, typical: 1}
  seq: {min: 1, max: 512, typical: 128}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
