site_name: Tilery
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from a folder
hooks: [docs/site_hooks.py]
exclude_docs: |
  /site_hooks.py
  __pycache__/

theme:
  name: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # many functions are made from tables
            docstring_style: null
            filters: public
            heading_level: 3
            members_order: __all__
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - Tutorials:
      - scheduling.md
      - tile-tutorial.md
  - Guides:
      - open-sizes.md
      - loops.md
      - gpu.md
      - torch.md
      - onnx.md
      - quantisation.md
      - generation.md
      - tuning.md
      - gnn.md
      - arrays.md
      - runtime.md
      - backends.md
      - porting.md
  - Reference:
      - reference.md
      - tile-reference.md
      - api.md
      - limits.md
      - performance.md
  - Developing:
      - architecture.md
      - CONTRIBUTING.md
