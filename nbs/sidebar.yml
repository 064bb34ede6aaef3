website:
  sidebar:
    collapse-level: 1
    contents:
      - index.ipynb
      - how_it_works.ipynb
      - benchmarks.ipynb
      - coming_from.ipynb
      - section: How to
        contents:
          - howto/sample_by_loss.ipynb
          - howto/drop_samples.ipynb
          - howto/metric_learning.ipynb
          - howto/bins.ipynb
          - howto/imbalance.ipynb
          - howto/train_faster.ipynb
          - howto/wrong_labels.ipynb
          - howto/own_policy.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - policies/track.ipynb
          - policies/by_loss.ipynb
          - policies/easy.ipynb
          - policies/noisy.ipynb
          - policies/weight.ipynb
          - policies/prune.ipynb
          - policies/balance.ipynb
          - policies/cycle.ipynb
          - policies/bins.ipynb
          - training/policy.ipynb
          - core/stats.ipynb
          - data/loader.ipynb
          - data/loss.ipynb
          - training/sampler.ipynb
          - training/saving.ipynb
          - report/audit.ipynb
          - report/plots.ipynb
          - report/show.ipynb
          - transforms.ipynb
          - digits.ipynb
          - demo.ipynb
      - section: Internals
        contents:
          - core/checks.ipynb
          - core/order.ipynb
          - core/plan.ipynb
          - core/draws.ipynb
          - core/quotas.ipynb
          - core/arrange.ipynb
          - core/labels.ipynb
          - core/noise.ipynb
          - data/source.ipynb
          - data/collate.ipynb
          - data/feeds.ipynb
          - data/targets.ipynb
          - data/catalog.ipynb
          - data/scores.ipynb
          - training/ranks.ipynb
          - training/rule.ipynb
          - training/binding.ipynb
          - training/planner.ipynb
          - training/ledger.ipynb
          - training/step.ipynb
          - training/driver.ipynb
          - policies/classwise.ipynb
