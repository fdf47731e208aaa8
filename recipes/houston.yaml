extends: paper
description: The HSRMamba paper's protocol and data split for Houston
data: {scene: houston}
