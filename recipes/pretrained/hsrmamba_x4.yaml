extends: hsrmamba_lite_x4.yaml
description: Continued pretraining of HSRMamba at x4
model: hsrmamba
start: hsrmamba_x4
optimizer: {lr: 1.5e-4}
schedule: {steps: 800}
