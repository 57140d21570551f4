# `mkdocs build` or `mkdocs serve`, with the extra `docs`. Every page under docs/ is in the site, and a warning fails it.
site_name: jax_splitk
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  links:
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The sources alone are read, so the site needs neither JAX nor a build.
            extensions: [docs/hooks.py:SharedArguments]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_submodules: true
