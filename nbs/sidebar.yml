# The notebooks that are not listed are internal, and `render` in _quarto.yml leaves them out of the site.
website:
  sidebar:
    collapse-level: 2
    contents:
      - text: Overview
        href: index.ipynb
      - tutorial.ipynb
      - choose.ipynb
      - section: How to
        contents:
          - howto/audit.ipynb
          - howto/review.ipynb
          - howto/wrong_labels.ipynb
          - howto/train_faster.ipynb
          - howto/imbalance.ipynb
          - howto/sites.ipynb
          - howto/sources.ipynb
          - howto/streams.ipynb
          - howto/worst_group.ipynb
          - howto/sample_by_loss.ipynb
          - howto/drop_samples.ipynb
          - howto/metric_learning.ipynb
          - howto/bins.ipynb
          - howto/resume.ipynb
          - howto/several_devices.ipynb
          - howto/hugging_face.ipynb
          - howto/instructions.ipynb
          - howto/lightning.ipynb
          - coming_from.ipynb
          - howto/own_policy.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - values.ipynb
          - streams/stream.ipynb
          - section: The audit
            contents:
              - audit/data.ipynb
              - audit/result.ipynb
              - audit/use.ipynb
          - section: Policies
            contents:
              - policies/adjust.ipynb
              - policies/balance.ipynb
              - policies/bins.ipynb
              - policies/length.ipynb
              - policies/cycle.ipynb
              - policies/size.ipynb
              - policies/together.ipynb
              - policies/prune.ipynb
              - policies/by_loss.ipynb
              - policies/easy.ipynb
              - policies/noisy.ipynb
              - policies/track.ipynb
              - policies/weight.ipynb
          - adapters/learner/freeze.ipynb
          - section: Labels, stats and plots
            contents:
              - audit/issues.ipynb
              - audit/fix.ipynb
              - audit/show.ipynb
              - audit/plots.ipynb
              - core/stats.ipynb
          - section: Saving
            contents:
              - adapters/learner/checkpoint/callback.ipynb
              - adapters/learner/saving.ipynb
              - formats.ipynb
          - section: Other trainers
            contents:
              - adapters/loop/plan_loader.ipynb
              - adapters/loop/sampler.ipynb
              - lightning.ipynb
              - transformers.ipynb
          - section: Building your own
            contents:
              - adapters/learner/policy.ipynb
              - hooks.ipynb
              - engine/answers.ipynb
              - transforms.ipynb
              - loading/indexed.ipynb
              - measure/unreduced.ipynb
      - section: How it works
        contents:
          - how_it_works.ipynb
          - combining.ipynb
          - works_with.ipynb
          - section: The audit's methods
            contents:
              - judging/judge.ipynb
              - audit/finders/predictors.ipynb
              - audit/finders/blending.ipynb
              - audit/finders/copies.ipynb
              - audit/finders/outliers.ipynb
              - audit/finders/answers.ipynb
              - judging/swaps.ipynb
              - judging/trust.ipynb
              - judging/confusions.ipynb
      - section: Benchmarks
        contents:
          - benchmarks.ipynb
          - demo.ipynb
