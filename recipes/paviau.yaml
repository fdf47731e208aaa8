extends: paper
description: The HSRMamba paper's protocol and data split for PaviaU
data: {scene: paviau}
