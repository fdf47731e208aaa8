extends: hsrmamba_lite_x4.yaml
description: Continued pretraining of the lite network at x8
model_options: {subspace: {window: 16, overlap: 4}}
start: hsrmamba_lite_x8
scale: 8
data: {sizes: [4, 6, 9, 13, 16], pixels: 1536}
optimizer: {lr: 5.0e-4}
schedule: {steps: 1600}
