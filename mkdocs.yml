# The manual as a site. `make docs` copies the pages into docs_dir, and builds them with Zensical.
site_name: Sounder
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
extra_css: [site.css]

theme:
  font: false  # The theme's own fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/environment.md
      - tutorials/loop.md
      - tutorials/algorithm.md
  - Environments:
      - environments.md
      - compiled-environments.md
      - lists.md
      - games.md
  - Training:
      - auto.md
      - algorithms.md
      - replay.md
      - planning.md
      - not-learning.md
      - Black-box search: search.md
  - Logs and earlier agents:
      - plants.md
      - logs.md
      - imitation.md
      - starting.md
      - migrating.md
  - Your own code:
      - models.md
      - own-loop.md
      - new-algorithms.md
      - shared-values.md
  - Running and deploying:
      - Runs: runs.md
      - tools.md
      - export.md
      - cluster.md
      - platforms.md
  - Reference:
      - Public names: reference.md
      - benchmarks.md
      - repository/CHANGELOG.md
      - architecture.md
      - internals.md
