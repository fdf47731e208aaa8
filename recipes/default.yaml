format: 1
description: A short training run from scratch on your cubes
near_bicubic: true
data:
  type: scenes
  degradation: {type: bicubic}
loss: {l1: 1}
optimizer: {name: adamw, lr: 5.0e-4, clip: 1}
schedule: {steps: 2000, warmup: 0.05, decay: cosine}
ema: 0.99
