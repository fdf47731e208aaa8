format: 1
extends: paper
description: A recipe that sets most keys
model: hsrmamba_lite_x2
model_options: {width: 8}
any_bands: true
near_bicubic: true
teacher: hsrmamba_lite_x2
seed: 3
data:
  validation_files: [second]
  band_step: 2
  degradation: {phase: centre, snr: 40}
  patch: 16
  batch: 2
loss: {sam: 0.1, gradient: 0.2, relative: 0.3, local: 0.4}
optimizer: {name: batched_muon, lr: 3e-4, clip: 1, options: {betas: [0.9, 0.99], widest: 64}}
schedule: {steps: 10, warmup: 0.1, decay: cosine, final: 0.01}
ema: 0.99
precision: bf16-mixed
cuda_graph: true
evaluation: {every: 5, keep: last}
log_every: 5
