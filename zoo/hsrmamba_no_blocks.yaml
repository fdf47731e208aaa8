description: HSRMamba with LFSE, HFSE and HLFD replaced by a plain VSSM
extends: hsrmamba_no_hfse
low: {type: vssm_bottleneck}
fuse: {type: vssm_bottleneck}
