project:
  type: website
  output-dir: _docs
  render:
    - "**/*.ipynb"
    - "guide/*.md"

execute:
  enabled: false

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    html-math-method: mathml

website:
  title: privlens
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Guide
        contents:
          - guide/studies.md
          - guide/privatizing.md
          - guide/lenses.md
          - guide/guarantees.md
          - guide/formats.md
          - guide/extending.md
          - guide/benchmarks.md
          - guide/replication.md
          - guide/contributing.md
      - section: Recipes
        contents: "recipes/*"
      - auto: api
