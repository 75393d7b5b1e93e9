# The manual as a site. `scripts/manual` copies the repository's pages to docs_dir, and builds it.
site_name: gril_jax
docs_dir: results/manual-pages
site_dir: results/manual
use_directory_urls: false

nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/gallery.md
  - Studies:
      - docs/experiments.md
      - docs/python.md
      - docs/metrics.md
      - docs/precision.md
      - docs/figures.md
      - docs/sweeps.md
      - docs/seeing.md
      - docs/trials.md
      - docs/large-studies.md
      - docs/gpu.md
  - Environments:
      - docs/your-problem.md
      - docs/environments.md
      - docs/pomdps.md
      - docs/continuous.md
      - docs/gymnasium.md
  - docs/agents.md
  - Your own code:
      - docs/writing-an-agent.md
      - docs/writing-an-environment.md
      - docs/functional.md
      - docs/tuning.md
  - Background:
      - docs/theory.md
      - docs/paper.md
      - docs/comparisons.md
      - docs/performance.md
      - docs/algorithm.md
      - docs/architecture.md
  - API reference:
      - docs/api/index.md
      - docs/api/envs.md
      - docs/api/agents.md
      - docs/api/discounts.md
      - docs/api/metrics.md
      - docs/api/planning.md
  - CHANGELOG.md

extra_css: [docs/tables.css]
theme:
  font: false
  features: [content.code.copy, navigation.footer, toc.integrate]
markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension # maths as MathML, which needs no script
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/api_pages.py]
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_bases: false
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
