extends: from_scratch.yaml
description: Continued pretraining of the lite network at x4, sized for one CPU core
start: hsrmamba_lite_x4
data: {scenes: 1600, shards: 16, pixels: 2048}
optimizer: {lr: 3.0e-4}
schedule: {steps: 8000}
precision: 32
evaluation: {every: 2000}
log_every: 100
