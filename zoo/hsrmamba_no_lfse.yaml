description: HSRMamba with LFSE replaced by a plain VSSM
extends: hsrmamba
low: {type: vssm_bottleneck}
