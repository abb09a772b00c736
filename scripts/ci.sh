# Everything that a change must pass. What uses one core runs beside what uses many.
# shellcheck shell=bash

# At a low priority, so that the tests beside them are not kept waiting.
run_slow_checks() {
  local status=0
  nice ./dev lint || status=1
  nice tests/sanitizers/run || status=1
  return $status
}

run_ci() {
  require lint
  require test
  configure
  (require_python) &
  local installer=$! status=0
  build_targets all || status=1
  wait $installer || fail "The Python packages did not install."
  ((status == 0)) || fail "The build failed."
  configure_with_python
  require_grpcurl
  build_targets all
  say "Built in $SECONDS s."

  run_slow_checks >build/slow_checks.log 2>&1 &
  local checks=$!
  (run_tests) || status=1
  say "Waiting for the linters and the sanitizers, which write to build/slow_checks.log."
  wait $checks || status=1
  cat build/slow_checks.log
  ((status == 0)) || fail "A test, a linter or a sanitizer failed; see above."
  say "Everything passed in $SECONDS s."
}
