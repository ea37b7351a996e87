extends: tuned.yaml
samples: [sample.npz]
targets:
  - {arch: cpu, precision: int8}
  - {arch: cuda:sm_90a, precision: int8}
