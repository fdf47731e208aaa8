description: HSRMamba, with each block as the paper's text describes it
type: wavelet_unet
width: 64
levels: 3
low: {type: lfse}
high: {type: hfse, reduction: 24}  # 3 sub-bands x 8, so the hidden width is 1/8 of one sub-band's
fuse: {type: hlfd}
