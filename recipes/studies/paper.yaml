format: 1
description: Tables I, III and IV of the HSRMamba paper, on the paper's scenes
recipes: [paviau]
scales: [4]
seeds: [0]
tables:
  I:
    title: "Table I: methods"
    recipes: [paviau, chikusei, houston]
    scales: [2, 4, 8]
    models: [dpir, sspsr, msdformer, swinir, essaformer, mambair, hsrmamba_published, hsrmamba]
    figure: fig5
  III:
    title: "Table III: each block replaced"
    models:
      - hsrmamba_published_no_lfse
      - hsrmamba_published_no_hfse
      - hsrmamba_published_no_hlfd
      - hsrmamba_published_no_blocks
      - hsrmamba_published
  IV:
    title: "Table IV: scan orders"
    models: [hsrmamba_window, hsrmamba_global, hsrmamba]
    figure: fig6
