#!/usr/bin/env bash
# Rewrites the image's two locks from pyproject.toml, with the newest releases that fit. Needs uv.
set -euo pipefail
cd "$(dirname "$0")"

# Arguments: the Python version, then a pin for each package that is held back, then uv's options.
resolve() {
    echo "# For Python $1 on x86-64 Linux. Written by deploy/lock.sh."
    tr ' ' '\n' <<<"$2" | uv pip compile ../pyproject.toml --constraints - --python-version "$1" \
        --python-platform x86_64-manylinux_2_36 --no-python-downloads --no-header --no-annotate "${@:3}"
}

# What the GPU tests and benchmarks ran on.
gpu=$(resolve 3.12 "torch==2.11.0 transformers==5.17.0")

# Torch's CPU build needs what PyPI's does, less CUDA and its own choice of Triton.
cpu=$(resolve 3.11 "torch==2.13.0" --overrides <(echo "triton==3.6.*") |
    sed -E -e '/^(cuda|nvidia)-/d' -e 's/^torch==.*/&+cpu/')

echo "$gpu" >requirements-gpu.txt
echo "$cpu" >requirements-cpu.txt
