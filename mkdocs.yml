site_name: tpurec
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Start:
      - installing.md
      - migration.md
      - torchrec-tpu.md
      - examples.md
      - clusters.md
  - Models:
      - collections.md
      - embeddings.md
      - optimizers.md
      - dynamic-ids.md
      - compile.md
      - sequences.md
      - trainers.md
      - profiling.md
      - operators.md
      - device.md
  - Placing tables:
      - plans.md
      - planner.md
      - engines.md
  - Jobs:
      - training.md
      - next-item.md
      - generative.md
      - data.md
      - checkpoints.md
      - export.md
      - serving.md
  - Reference:
      - glossary.md
      - api.md
      - compatibility.md
      - limits.md
      - performance.md
      - process.md
      - architecture.md
