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
  - Tutorial: tutorial.md
  - Guides:
      - training.md
      - serving.md
  - Sharding a model:
      - plans.md
      - values.md
      - models.md
      - structure.md
      - kernels.md
      - experts.md
      - microbatches.md
      - pipelines.md
      - memory.md
      - retargeting.md
      - checking.md
      - running.md
      - jit.md
      - explain.md
      - time.md
      - compilers.md
      - planner.md
      - testing.md
      - migrating.md
  - Reference:
      - commands.md
      - api.md
      - sharding.md
      - tenzr-opt.md
      - passes.md
      - limits.md
      - xla-faults.md
      - figures.md
      - architecture.md
