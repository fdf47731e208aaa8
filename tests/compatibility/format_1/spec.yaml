extends: hsrmamba
description: A spec with nested slots
scale: 2
width: 8
levels: 2
subspace: {components: 4, window: 20}
low: vssm_bottleneck
high: {reduction: 12, local_kernel: 3, mixer: {order: window, stripe_length: 2, state: 8}}
fuse: {type: matching_attention, residual: true}
