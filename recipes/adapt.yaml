format: 1
description: Fine-tune pretrained weights on your scene and your sensor's degradation
start: hsrmamba_lite_x4
data:
  type: scenes
  validation: 0.2  # twice the default, because this split decides whether the initial checkpoint is kept
  degradation: {type: bicubic}
loss: {relative: 1}
optimizer: {name: adamw, lr: 1.0e-4, weight_decay: 0, clip: 1}
schedule: {steps: 300, warmup: 0.05, decay: cosine}
