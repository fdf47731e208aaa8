extends: paper
description: The HSRMamba paper's protocol and data split for Chikusei
data: {scene: chikusei}
