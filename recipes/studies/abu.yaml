format: 1
description: The paper's comparison on five AVIRIS crops of the Airport-Beach-Urban set, with equal step counts
recipes: [paper]
set:
  data:
    files: [abu_airport_1, abu_airport_2, abu_urban_4, abu_urban_5]
    test_files: [abu_airport_3]
    band_step: 2  # 103 bands, the same count as PaviaU
    stride: 1
  schedule: {steps: 1000}
  evaluation: {convention: standard, every: 250}
  log_every: 50
scales: [4]
seeds: [0]
tables:
  I:
    title: "Table I: methods"
    models: [dpir, sspsr, msdformer, swinir, essaformer, mambair, hsrmamba]
    figure: fig5
  III:
    title: "Table III: each block replaced"
    models: [hsrmamba_no_lfse, hsrmamba_no_hfse, hsrmamba_no_hlfd, hsrmamba_no_blocks, hsrmamba]
  IV:
    title: "Table IV: scan orders"
    models: [hsrmamba_window, hsrmamba_global, hsrmamba]
    seeds: [0, 1, 2]
    figure: fig6
