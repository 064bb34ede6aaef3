project:
  output-dir: _docs

website:
  title: "fastai_dynsample"
  site-url: "/"
  description: "Decide, while a fastai model trains, which samples it sees"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
