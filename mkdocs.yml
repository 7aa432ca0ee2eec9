# The manual and the API reference as a site: `make docs`.
# The site is laid out as the repository is (docs/site_hooks.py), so paths here start at its root.
site_name: kvcomp
strict: true
use_directory_urls: false  # so that the built pages open without a server
exclude_docs: |
  *.py
  __pycache__
watch: [README.md, notebooks, kvcomp, presses]
hooks: [docs/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Quick start: README.md
      - Notebooks: notebooks
      - Moving from kvpress: docs/from-kvpress.md
  - Compress a context:
      - The pipeline: docs/pipeline.md
      - Agents and tools: docs/agents.md
      - Choosing a press: docs/presses.md
      - Your own model calls: docs/generate.md
      - Supported models: docs/models.md
      - Tuned and quantised models: docs/tuned-models.md
      - Streams without end: docs/streams.md
      - Calibration: docs/calibration.md
  - Write a method:
      - Writing a press: docs/writing-a-press.md
      - Writing a selector: docs/selectors.md
      - Fewer bits: docs/codecs.md
      - Training through the cache: docs/training.md
  - Compare methods:
      - Sweeps: docs/sweeps.md
      - Benchmarks: docs/benchmarks.md
      - Your data: docs/your-data.md
      - Sweeps from Python: docs/your-own.md
      - lm-evaluation-harness: docs/lm-eval.md
      - A server for agents: docs/server.md
      - Clusters: docs/clusters.md
  - Read the results:
      - Results: docs/results.md
      - Plots: docs/plots.md
      - Tables for a paper: docs/paper.md
  - Measurements:
      - Condense: docs/condense.md
      - The study: docs/study.md
      - Performance: docs/performance.md
  - API reference:
      - Names and shapes: docs/api/index.md
      - Running a model: docs/api/running.md
      - Built-in presses: docs/api/presses.md
      - Base classes: docs/api/base-classes.md
      - What a press sees: docs/api/views.md
      - Codecs: docs/api/codecs.md
      - Sweeps and results: docs/api/sweeps.md
      - Plots and tables: docs/api/plots.md
      - Files and commands: docs/api/files.md
  - Details:
      - When results are reused: docs/resuming.md
      - File formats: docs/formats.md
      - Architecture: docs/architecture.md
      - Contributing: docs/contributing.md

theme:
  name: material
  font: false  # a page loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.follow]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight:
      # The manual's commands have no prompt, and would be greyed out as output.
      extend_pygments_lang: [{name: console, lang: bash}]
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in the repository and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, and nothing is imported
            preload_modules: [kvcomp]  # the presses inherit arguments from its classes
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            signature_crossrefs: true
            docstring_section_style: list
            line_length: 80
