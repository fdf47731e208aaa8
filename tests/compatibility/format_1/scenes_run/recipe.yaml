format: 1
description: ''
model: hsrmamba_lite
model_options:
  width: 8
  stages: 1
  depth: 1
scale: 4
any_bands: false
near_bicubic: true
start: null
teacher: null
seed: 0
data:
  type: scenes
  variable: null
  band_axis: null
  band_step: 1
  scene: null
  files: []
  validation_files: []
  test_files: []
  validation: 0.1
  test: 0.2
  degradation:
    type: bicubic
    sigma: null
    fwhm: null
    size: null
    phase: centre
    snr: null
  patch: 16
  stride: null
  batch: 2
  augment: true
  data_range: null
loss:
  l1: 1.0
optimizer:
  name: adamw
  lr: 0.003
  weight_decay: 0.01
  clip: 1.0
  options: {}
schedule:
  steps: 8
  epochs: null
  warmup: 0.05
  decay: cosine
  final: 0.0
ema: 0.99
precision: '32'
cuda_graph: false
evaluation:
  every: 2
  keep: last
  convention: standard
log_every: 2
