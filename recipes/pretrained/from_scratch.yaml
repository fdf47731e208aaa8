format: 1
description: Pretraining for any sensor from scratch, sized for a GPU
model: hsrmamba_lite
model_options: {subspace: {blur_conditioning: true}}
scale: 4
data:
  type: any_sensor
  validation: [san_diego, muufl_1, muufl_2, abu_urban_1, abu_urban_2]
  imagery:
    aerial: [aerial_naip, aerial_neon, aerial_ucmerced]
    multispectral: [multispectral_sentinel2]
    hyperspectral: [hyperspectral_neon]
    photograph: [photograph_gb82]
  validation_images: [OSBS_*, SOAP_*]  # two NEON sites
  scenes: 6400
  scene_size: 192
  shards: 64
  kinds: {real: 18, hyperspectral: 4, aerial: 30, multispectral: 11, photograph: 8, drawn: 20, mixed: 6, soft: 3}
  sizes: [6, 9, 13, 18, 25, 32]
  pixels: 16384
  known_blur: 0.55
  defocus: 0.08
loss: {relative: 1, local: 0.2}
optimizer: {name: batched_muon, lr: 1.5e-3, weight_decay: 0.05, clip: 1, options: {betas: [0.9, 0.99]}}
schedule: {steps: 40000, warmup: 0.02, decay: linear}
precision: bf16-mixed
cuda_graph: true
evaluation: {every: 5000, keep: last}
log_every: 500
