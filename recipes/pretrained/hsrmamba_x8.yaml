extends: hsrmamba_lite_x8.yaml
description: Continued pretraining of HSRMamba at x8
model: hsrmamba
start: hsrmamba_x8
data: {pixels: 768}
optimizer: {lr: 4.0e-4}
schedule: {steps: 600}
