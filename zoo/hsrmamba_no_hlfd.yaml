description: HSRMamba with HLFD replaced by a plain VSSM
extends: hsrmamba
fuse: {type: vssm_bottleneck}
