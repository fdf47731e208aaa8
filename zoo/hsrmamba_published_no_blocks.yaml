description: The published HSRMamba with LFSE, HFSE and HLFD replaced by matching attention
extends: hsrmamba_published_no_hfse
low: {type: matching_attention}
fuse: {type: matching_attention}
