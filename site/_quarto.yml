project:
  type: website
  output-dir: ../site
  resources: [LICENSE, reports/*.html, reports/*.svg, copy_buttons.js]

website:
  title: qresearch
  search: true
  page-navigation: true
  navbar:
    left:
      - { text: Tutorials, href: nbs/tutorials/from_names.ipynb }
      - { text: Manual, href: docs/installing.md }
      - { text: Lessons, href: lessons.md }
      - { text: API, href: api/index.md }
      - { text: Reports, href: gallery.md }

format:
  html:
    css: styles.css
    toc: true
    toc-depth: 2
    # Browsers draw MathML themselves, so a page fetches nothing from elsewhere.
    html-math-method: mathml
    code-overflow: wrap
    code-copy: true
    filters: [commands.lua]
    tbl-colwidths: false
    grid: { body-width: 900px }

execute:
  enabled: false
