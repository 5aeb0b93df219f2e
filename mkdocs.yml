# The manual as a site: `mkdocs build` writes it to out/site, and `mkdocs serve` shows it. Both need the extra `docs`.
site_name: graphc
site_dir: out/site
theme: {name: readthedocs, highlightjs: false}
hooks: [tools/site_files.py]
markdown_extensions: [pymdownx.superfences]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # the public names are imported at their first use
            filters: ["!^_", "!^ranks?$"]  # the class's docstring explains those two, and they would show that of `int`
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            separate_signature: true
nav:
  - README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/training.md
      - docs/recipes.md
      - docs/pytorch.md
      - docs/huggingface.md
      - docs/onnx.md
      - docs/transformers.md
      - docs/quantization.md
      - docs/memory.md
      - docs/cuda.md
      - docs/parallel.md
      - docs/deploying.md
  - Reference:
      - docs/api.md
      - docs/reference.md
      - docs/language.md
      - docs/ops.md
      - docs/limits.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/walkthrough.md
      - docs/architecture.md
      - docs/passes.md
      - docs/kernels.md
      - docs/glossary.md
      - docs/contributing.md
