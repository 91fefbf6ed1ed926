site_name: cl-interp
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
extra_css: [manual.css]
nav:
  - index.md
  - methods.md
  - glossary.md
  - Using it:
      - report.md
      - diff.md
      - study-file.md
      - text.md
      - checkpoints.md
      - frameworks.md
      - arrays.md
      - python.md
      - analyses.md
      - crosscoders.md
      - training.md
      - extending.md
  - Findings:
      - toy-models.md
      - case-studies/README.md
      - case-studies/causes.md
      - case-studies/prevention.md
      - case-studies/face-to-forgetting.md
      - case-studies/heads-collapse.md
      - case-studies/low-rank.md
      - case-studies/plasticity.md
  - Reference:
      - definitions.md
      - formats.md
      - architecture.md
      - api.md
  - Benchmarks:
      - benchmarks/features.md
      - benchmarks/stages.md
      - benchmarks/text.md
      - benchmarks/crosscoders.md
      - benchmarks/analyses.md
