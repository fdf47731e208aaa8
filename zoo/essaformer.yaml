description: ESSAformer, a transformer with linear spectral-correlation attention
type: essaformer
width: 64  # 256 in the ESSAformer paper
