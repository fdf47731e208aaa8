description: MSDformer, a transformer with deformable attention across channels
type: msdformer
width: 240
depth: 4
heads: 6
group_size: 8
group_overlap: 0
