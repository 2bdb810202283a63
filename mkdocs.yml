# `make docs` copies the repository here, so that the same links work on the site and in a clone.
docs_dir: build/manual
site_dir: build/site
site_name: ray-pg-resize
site_description: Ray placement groups that grow and shrink while their work keeps running
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - docs/quickstart.md
  - docs/concepts.md
  - Guides:
      - docs/guides/serve.md
      - docs/guides/training.md
      - docs/guides/jobs.md
      - docs/guides/teams.md
      - docs/guides/maintenance.md
      - docs/guides/kuberay.md
  - docs/troubleshooting.md
  - Reference:
      - docs/reference/README.md
      - docs/reference/python.md
      - docs/reference/cli.md
      - docs/reference/groups.md
      - docs/reference/native.md
      - docs/reference/actor-groups.md
      - docs/reference/sharing.md
      - docs/reference/queues.md
      - docs/reference/jobs.md
      - docs/reference/serve.md
      - docs/reference/training.md
      - docs/reference/sharded-training.md
      - docs/reference/operating.md
      - docs/reference/deploying.md
      - docs/reference/kubernetes.md
  - docs/architecture.md
  - docs/failures.md
  - docs/performance.md
  - SECURITY.md
  - docs/contributing.md
  - CHANGELOG.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [griffe_sphinx]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
