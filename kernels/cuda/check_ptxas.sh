#!/bin/sh
# check_ptxas.sh error|warning COMMAND...
#
# Runs a compile command that has -Xptxas=-v, and objects if a kernel spills registers or ptxas had
# to serialise its wgmma (C75xx). ptxas reports both as mere information; either can halve a speed.
# Only sm_80 and sm_90a are tuned, so a spill on another target is let be. So is a little stack,
# which ptxas takes from outside the loops first: 32 bytes, or 80 for the mma.sync latent decode,
# which widens FP8 by shifts and needs that much.

severity=$1
shift
report=$("$@" 2>&1)
status=$?
printf '%s\n' "$report" | grep -v -e '^ptxas info' -e 'bytes stack frame' -e '^$' >&2
faults=$(printf '%s\n' "$report" | awk '
  /Compiling entry function/ { kernel = $0 }
  /\(C75[0-9][0-9]\)/ { print }
  /bytes spill stores/ && $5 > 0 && kernel ~ /sm_(80|90a)/ && $1 > (kernel ~ /LatentDecode/ ? 80 : 32) {
    print kernel; print
  }')
if [ -n "$faults" ]; then
  printf '%s\n' "$faults" >&2
  echo "$severity: a kernel spills or serialises; see docs/kernels/tuning.md" >&2
  [ "$severity" = warning ] || exit 1
fi
exit "$status"
