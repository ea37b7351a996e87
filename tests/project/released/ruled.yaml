extends: tuned.yaml
targets:
  - arch: cpu
    tiling: [{match: contract_17bda45942, cube: {m: 12}}]
    fusion: {rules: [{match: contract_d440b014fd, depth: false}]}
  - arch: cuda:sm_90a
    precision: {default: fp16, rules: [{match: contract_83c8e96774, precision: fp32}]}
    tiling: [{match: contract_865336a808, cube: {m: 128, n: 48}}]
  - arch: cuda:sm_80
    precision: {default: fp16, weights: int4}
    tiling:
      - {match: contract_18a4ae2d41, cube: {m: 128}}
      - {match: generic_2deef41d89, vec: [2, 64]}
      - {match: attention_c926acf646, attention: {keys: 48}}
