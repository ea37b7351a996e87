# A small language model. `make model RECIPE=recipes/smollm2.yaml` exports it if it is missing; generate.py runs it.
model: ../models/smollm2.onnx

dims:
  batch: 1
  seq: {min: 1, max: 512, typical: 1}
  past: {min: 0, max: 8192, typical: 512}

state: {"present.*": "past_key_values.*"}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
