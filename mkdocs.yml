site_name: hsrblocks
site_description: Hyperspectral super-resolution in PyTorch
exclude_docs: "*.py\nhooks/"
watch: [hsrblocks, zoo, CHANGELOG.md, CITATION.cff]
hooks: [docs/hooks/pages.py]
extra_css: [assets/site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # pages must make no external requests
  icon: {logo: material/layers-triple}
  favicon: assets/icon.svg
  features: [navigation.sections, navigation.indexes, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}

plugins:
  - search:
      separator: '[\s\-,.:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_overloads: false
            line_length: 76
            docstring_section_style: list
            members_order: source

markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Quick start: index.md
  - Guides:
      - Upscale a scene: upscale.md
      - Use a block in another network: drop-in.md
      - Build an ablation: ablation.md
      - Register a custom block: register.md
      - Train and fine-tune: training.md
      - Evaluate: evaluation.md
      - Reproduce the paper: paper.md
      - Replace mamba-ssm's scan: scan.md
      - Compile and export: export.md
      - Share a model: sharing.md
      - Count parameters and MACs: counting.md
  - Blocks:
      - blocks/index.md
      - LFSE: blocks/lfse.md
      - HFSE: blocks/hfse.md
      - HLFD: blocks/hlfd.md
      - StripeVSSM: blocks/stripe_vssm.md
      - DWT: blocks/dwt.md
      - IWT: blocks/iwt.md
      - VSSMBottleneck: blocks/vssm_bottleneck.md
      - MatchingAttention: blocks/matching_attention.md
  - Models:
      - Model zoo: zoo.md
      - Networks: networks.md
      - Any band count: any-band.md
      - Pretrained weights: weights.md
      - Baselines: baselines.md
  - Results:
      - Performance: performance.md
      - Replication study: study.md
      - Tables II and III: tables.md
      - Differences from the paper: differences.md
  - Reference:
      - Python API: api.md
      - Command line: commands.md
      - File formats: formats.md
      - Band axis: band-axis.md
      - netCDF and HDF5: netcdf.md
      - Specs: specs.md
      - Recipes and studies: recipes.md
      - Checkpoints: checkpoints.md
      - Limitations: limits.md
  - Project:
      - Contributing: contributing.md
      - Changelog: changelog.md
      - Citation: citation.md
