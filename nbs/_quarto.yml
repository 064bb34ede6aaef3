project:
  type: website

filters: [tidy.lua]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
