project:
  type: website
  render: # The pages of sidebar.yml
    - /*.ipynb
    - "!/digits.ipynb"
    - "!/demo_tasks.ipynb"
    - /howto/*.ipynb
    - /policies/*.ipynb
    - "!/policies/turns.ipynb"
    - /adapters/learner/checkpoint/callback.ipynb
    - /adapters/learner/freeze.ipynb
    - /adapters/learner/policy.ipynb
    - /adapters/learner/saving.ipynb
    - /adapters/loop/plan_loader.ipynb
    - /adapters/loop/sampler.ipynb
    - /audit/data.ipynb
    - /audit/result.ipynb
    - /audit/use.ipynb
    - /audit/finders/answers.ipynb
    - /audit/finders/blending.ipynb
    - /audit/finders/copies.ipynb
    - /audit/finders/outliers.ipynb
    - /audit/finders/predictors.ipynb
    - /audit/fix.ipynb
    - /audit/issues.ipynb
    - /audit/plots.ipynb
    - /audit/show.ipynb
    - /core/stats.ipynb
    - /streams/stream.ipynb
    - /judging/judge.ipynb
    - /judging/swaps.ipynb
    - /judging/trust.ipynb
    - /judging/confusions.ipynb
    - /engine/answers.ipynb
    - /loading/indexed.ipynb
    - /measure/unreduced.ipynb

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
