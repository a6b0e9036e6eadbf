#!/usr/bin/env bash
# Runs all tests. Needs cargo, C and C++ compilers and Python, but no GPU.
# With COMMSAT_REQUIRE_GPU=1, the tests that need a GPU fail if there is none.
set -euo pipefail
cd "$(dirname "$0")"

source .ci/environment
cargo test --workspace
# The tests that need a GPU or NVRTC are marked as ignored. Run those that this machine can.
doctor=$("${CARGO_TARGET_DIR:-target}/debug/commsat" doctor)
if [ -n "${COMMSAT_REQUIRE_GPU:-}" ] || ! grep -q 'missing:' <<<"$doctor"; then
    cargo test --workspace --test suite -- --ignored
elif ! grep -q '^NVRTC.*missing:' <<<"$doctor"; then
    cargo test --workspace --test suite -- --ignored with_nvrtc
fi
maturin develop
pytest
