description: DPIR's non-local U-Net, applied after bicubic upsampling
type: dpir
width: 64
depth: 1
