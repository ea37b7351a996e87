# ViT-B/16. `make model RECIPE=recipes/vit.yaml` exports the model if it is missing.
model: ../models/vit.onnx

dims:
  batch: {min: 1, max: 64, typical: 1}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
