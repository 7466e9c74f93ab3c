#!/usr/bin/env bash
# Installs the committed code from a wheel and from a git URL, each into a clean environment
# outside the checkout, and runs the demo there.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" clone
python3 -m pip wheel --quiet --no-deps --wheel-dir . ./clone
for source in ./*.whl "git+file://$repository"; do
    rm -rf environment demo
    python3 -m venv environment
    environment/bin/pip install --quiet --no-compile "$source"
    environment/bin/toolkit demo --out demo
    echo "Installing from $source passed."
done
