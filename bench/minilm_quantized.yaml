# MiniLM as its publisher quantised it: int8 weights, and activations scaled on each run.
extends: ../recipes/minilm.yaml
model:
  hub: Xenova/all-MiniLM-L6-v2
  file: onnx/model_quantized.onnx
target: cpu
