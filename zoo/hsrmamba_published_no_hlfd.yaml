description: The published HSRMamba with HLFD replaced by matching attention
extends: hsrmamba_published
fuse: {type: matching_attention}
