# The test suites.
# shellcheck shell=bash

# CTest shows a program's output only if it fails, which would hide the tests that it skipped.
summarise_googletest() {
  awk '/^[0-9]+\/[0-9]+ Test: / { name = $3 }
       /^\[  (PASSED  |SKIPPED |FAILED  )\] [0-9]+ test/ { print "  " name ": " $0 }
       after_skip && NF && !seen[$0]++ && ++reasons[name] <= 3 { print "  " name ": skipped: " $0 }
       { after_skip = /: Skipped$/ }' build/Testing/Temporary/LastTest.log
}

test_cpp() {
  local status=0
  ctest --preset default --parallel "$(job_count)" "$@" || status=$?
  summarise_googletest
  return $status
}

test_python() { PYTHONPATH=$PWD/build/python "$QUIRE_PYTHON" -m pytest "$@"; }

# run_tests [SUITE [ARGUMENT...]]
run_tests() {
  export QUIRE_BUILD=$PWD/build QUIRE_PROGRAM=$PWD/build/quire
  if (($# == 0)); then
    local failed=()
    test_cpp "$@" || failed+=(cpp)
    test_python "$@" || failed+=(python)
    ((${#failed[@]} == 0)) || fail "Tests failed: ${failed[*]}"
    say "Tests passed in $SECONDS s."
  elif declare -F "test_$1" >/dev/null; then
    "test_$1" "${@:2}"
  else
    "tests/$1/run" "${@:2}"
  fi
}

is_suite() { [[ $1 == cpp || $1 == python || -x tests/$1/run ]]; }
