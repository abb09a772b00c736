#!/bin/sh
# Runs a compile command that has -Xptxas=-v, and fails if a kernel spills registers or ptxas had to
# serialise its wgmma (C75xx). ptxas reports both as mere information, and either can halve a speed.

report=$("$@" 2>&1)
status=$?
printf '%s\n' "$report" | grep -v -e '^ptxas info' -e 'bytes stack frame' -e '^$' >&2
faults=$(printf '%s\n' "$report" | awk '
  /Compiling entry function/ { kernel = $0 }
  /\(C75[0-9][0-9]\)/ { print }
  /bytes spill stores/ && $5 + $9 > 0 { print kernel; print }')
if [ -n "$faults" ]; then
  printf '%s\n' "$faults" >&2
  echo "error: a kernel spills or serialises; see docs/kernels/prefill.md" >&2
  exit 1
fi
exit "$status"
