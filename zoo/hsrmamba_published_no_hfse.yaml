description: The published HSRMamba with HFSE replaced by matching attention
extends: hsrmamba_published
high: {type: matching_attention, reduction: 24, residual: true}
