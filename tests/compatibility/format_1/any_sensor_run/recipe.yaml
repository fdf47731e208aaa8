format: 1
description: ''
model: hsrmamba_lite
model_options:
  width: 16
  stages: 1
  depth: 1
scale: 2
any_bands: false
near_bicubic: false
start: null
teacher: null
seed: 0
data:
  type: any_sensor
  variable: null
  band_axis: null
  band_step: 1
  validation:
  - second
  scenes: 12
  kinds:
    real: 0.35
    photograph: 0.15
    drawn: 0.35
    mixed: 0.15
    soft: 0.2
  sizes:
  - 8
  - 12
  pixels: 256
loss:
  local: 0.3
  relative: 1.0
optimizer:
  name: batched_muon
  lr: 0.0007
  weight_decay: 0.05
  clip: 1.0
  options:
    betas:
    - 0.9
    - 0.99
schedule:
  steps: 8
  epochs: null
  warmup: 0.02
  decay: linear
  final: 0.0
ema: 0.999
precision: '32'
cuda_graph: true
evaluation:
  every: 2
  keep: last
  convention: standard
log_every: 2
