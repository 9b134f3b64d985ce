site_name: esteq
site_description: M-estimation in plain NumPy
use_directory_urls: false  # so that the built site opens from disk
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
hooks: [docs/assets/mathml.py]
exclude_docs: |
  *.py
  __pycache__/
extra_css: [assets/style.css]

nav:
  - Getting started: index.md
  - Coming from other tools: other-tools.md
  - Recipes:
      - Biostatistics: biostatistics.md
      - Econometrics: econometrics.md
  - Your own estimator:
      - Writing ψ: psi.md
      - Effects in ψ: effects-in-psi.md
      - What is fast: routes.md
      - Ready-made equations: equations.md
      - GMM: gmm.md
      - Dask: dask.md
      - Errors and their remedies: errors.md
  - Inference:
      - Choosing a covariance: covariances.md
      - Covariance formulas: covariance-formulas.md
      - Results: results.md
      - Tests and confidence sets: tests-and-sets.md
      - Combining estimates: combining.md
      - Terms, tables and plots: tables.md
      - The cross-check: cross-check.md
      - Models of other libraries: other-models.md
  - Built-in models:
      - Regression: models.md
      - Model formulas: formulas.md
      - Absorbed effects: effects.md
      - GEE: gee.md
      - Survival curves: survival.md
      - Cox regression: cox.md
      - Treatment effects: treatment-effects.md
  - Studying an estimator:
      - derive.md
      - simulate.md
      - coverage.md
  - Reference:
      - reference/fitting.md
      - reference/models.md
      - reference/covariances.md
      - reference/results.md
      - reference/equations.md
      - reference/studying.md
  - The project:
      - limits.md
      - benchmarks.md
      - architecture.md

theme:
  name: material
  font: false  # the site loads nothing from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            # The models take subset, nuisance and withhold as **shared.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            line_length: 90
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
