# ResNet-50. `make model RECIPE=recipes/resnet50.yaml` exports the model if it is missing.
model: ../models/resnet50.onnx

dims:
  batch: {min: 1, max: 64, typical: 1}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
