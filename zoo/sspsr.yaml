description: SSPSR, a branch shared between band groups and a trunk on all bands
type: sspsr
width: 64  # 256 in the SSPSR paper
depth: 3
group_size: 8
group_overlap: 2
