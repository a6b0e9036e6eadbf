#!/usr/bin/env bash
# Runs all tests. Needs cargo, C and C++ compilers and Python, but no GPU.
set -euo pipefail
cd "$(dirname "$0")"

source .ci/environment
cargo test --workspace
maturin develop
pytest
