description: The published HSRMamba with LFSE replaced by matching attention
extends: hsrmamba_published
low: {type: matching_attention}
