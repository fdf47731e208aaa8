format: 1
description: The training protocol of the HSRMamba paper (Section III), for any cubes
model: hsrmamba_published
data:
  type: scenes
  degradation: {type: gaussian, sigma: 0.5, size: 3, phase: corner}
  patch: null  # the default size: 64, or 128 at x8
  stride: 16
  batch: 8
loss: {l1: 1}
optimizer: {name: adamw, lr: 1.0e-4}
schedule: {epochs: 50}
evaluation: {convention: paper}
