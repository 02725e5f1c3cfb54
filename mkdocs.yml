site_name: talweg
site_description: One training recipe, run natively and fast in PyTorch, JAX and Keras.
use_directory_urls: false  # so that the pages also open from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.top, toc.follow]

nav:
  - Home: index.md
  - Guides:
      - guides/switch.md
      - guides/from-scratch.md
      - guides/fine-tune.md
      - guides/memory.md
      - guides/devices.md
      - guides/prune.md
      - guides/move-a-run.md
      - guides/write-a-rule.md
  - Recipes:
      - recipes.md
      - auto.md
      - choosing.md
      - rules.md
      - presets.md
      - routing.md
      - averaging.md
  - Frameworks:
      - torch.md
      - jax.md
      - keras.md
      - trainers.md
  - Tools:
      - explain.md
      - diagnostics.md
      - race.md
      - doctor.md
      - helpers.md
  - Reference:
      - reference/index.md
      - reference/recipes.md
      - reference/rules.md
      - reference/schedules.md
      - reference/torch.md
      - reference/jax.md
      - reference/keras.md
      - reference/snapshots.md
      - reference/race.md
      - reference/writing-rules.md
      - reference/linalg.md
      - reference/nn.md
  - About:
      - performance.md
      - versions.md
      - architecture.md

# `make docs` builds with --strict, which turns each of these warnings into an error.
validation:
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

watch: [src]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is read and never imported, so no framework is needed
            docstring_style: google
            docstring_section_style: list
            members: false  # a page lists the methods that are meant for users
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            line_length: 88
