# A custom operator with kernels of its own. The model also defines it as a function, which `verify` checks them against.
model: model.onnxtxt

dims:
  rows: {min: 1, max: 4096, typical: 64}

operators:
  - match: com.example.ScaleByPeak
    outputs: [{shape: "inputs[0].shape"}]
    templates:
      cpu: scale_by_peak.c.j2
      cuda: scale_by_peak.cu.j2

targets: [cpu, "cuda:sm_90a"]
