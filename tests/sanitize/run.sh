#!/usr/bin/env bash
# Builds the driver with AddressSanitizer and UBSan, and runs it:  tests/sanitize/run.sh [count [first seed]]
set -euo pipefail
cd "$(dirname "$0")/../.."
driver=$(mktemp)
trap 'rm -f "$driver"' EXIT
"${CXX:-c++}" -std=c++20 -I. -O1 -g1 -ffp-contract=off -Wall -Wextra \
  -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
  tests/sanitize/driver.cc ffi/call/{axes,call,overlap,ragged,scaling,stack}.cc ffi/{layout,planner}/*.cc \
  ffi/cpu/{ragged,stages,tile}.cc -o "$driver"
"$driver" "$@"
