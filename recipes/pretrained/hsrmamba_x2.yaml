extends: x2_stage_2.yaml
description: The shipped x2 weights. Give --start the run of x2_stage_2
seed: 5
data: {scenes: 4000}
optimizer: {lr: 6.0e-4}
schedule: {steps: 26000, warmup: 0.005}
evaluation: {every: 2000}
