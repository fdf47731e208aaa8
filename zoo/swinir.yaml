description: The lightweight SwinIR, with shifted-window attention
type: swinir
width: 60  # the classical model has width 180, 6 groups and the pixelshuffle upsampler
groups: 4
depth: 6
heads: 6
window: 8
mlp_ratio: 2
upsampler: pixelshuffledirect
