description: MambaIR, residual groups of state-space blocks
type: mambair
width: 96  # the MambaIR paper uses width 180 and 6 groups
groups: 4
depth: 6
order: global
