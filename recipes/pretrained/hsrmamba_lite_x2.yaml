extends: hsrmamba_lite_x4.yaml
description: Continued pretraining of the lite network at x2
start: hsrmamba_lite_x2
scale: 2
data: {sizes: [9, 13, 18, 25, 32]}
optimizer: {lr: 5.0e-4}
schedule: {steps: 2500}
