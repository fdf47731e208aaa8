description: HSRMamba with the released code's layer sizes, which reproduce the paper's counts
extends: hsrmamba
low: {mixer: {bias: true}}
high: {global_kernel: 1, local_kernel: 3, mixer: {bias: true}}
fuse: {mixer: {bias: true}}
