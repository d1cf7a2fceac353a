site_name: tenzr-mlir
site_description: Shard a model after it has been exported.
strict: true
use_directory_urls: false  # so that the pages also open from the disk

# No repo_url and no web font: with either, the pages would fetch from the network.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Guides:
      - training.md
      - serving.md
      - plans.md
      - explain.md
      - compiler.md
  - Reference:
      - planner.md
      - values.md
      - memory.md
      - microbatches.md
      - experts.md
      - models.md
      - hardware.md
      - commands.md
      - api.md
      - passes.md
      - limits.md
      - figures.md
      - architecture.md
