model: model.onnxtxt
dims: {batch: {min: 1, max: 4, typical: 2}}
stitch: graph
targets:
  - cpu
  - {arch: cuda:sm_90a, precision: fp16}
  - {arch: cuda:sm_80, precision: {default: fp16, weights: int4}}
  - {arch: vulkan, precision: fp16}
