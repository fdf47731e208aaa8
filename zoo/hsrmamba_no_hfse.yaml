description: HSRMamba with HFSE replaced by a plain VSSM
extends: hsrmamba
high: {type: vssm_bottleneck, reduction: 24}
