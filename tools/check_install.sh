#!/usr/bin/env bash
# Installs the wheel, the sdist and the committed git tree, each into a clean environment, and runs the demo there.
set -euo pipefail
repo="$PWD"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
python -m build -q --outdir "$work/dist" "$repo"
cd "$work"
for source in dist/*.whl dist/*.tar.gz "git+file://$repo"; do
  python -m venv --clear env
  env/bin/pip install -q --no-compile "$source"
  env/bin/python -m fastai_dynsample.demo > demo.txt 2>&1 || { cat demo.txt; exit 1; }
  env/bin/python -c 'import fastai_dynsample as dyn, numpy; dyn.audit_data(numpy.eye(9), quiet=True).to_html("page.html")'
  if grep Warning demo.txt; then exit 1; fi
  echo "$source: $(grep SkipEasy demo.txt)"
done
