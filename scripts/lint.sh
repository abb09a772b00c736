# The formatter, the linters and the type checker.
# shellcheck shell=bash

# The files that git tracks or would track, among those that match these patterns.
sources() {
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    [[ ! -f $file ]] || echo "$file"
  done
}

# llvm_tool NAME VERSION...: Debian gives these programs a version in their names, and conda-forge
# may not.
llvm_tool() {
  local version
  for version in "${@:2}"; do command -v "$1-$version" && return; done
  command -v "$1"
}

format_sources() {
  sources '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs "$(llvm_tool clang-format 19)" -i
  "$QUIRE_PYTHON" -m ruff format
}

lint_format() {
  sources '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs "$(llvm_tool clang-format 19)" --dry-run --Werror
}

lint_shell() { sources dev .ci/run '*.sh' 'tests/*/run' | xargs shellcheck -x -e SC1091; }

lint_python() {
  "$QUIRE_PYTHON" -m ruff format --check && "$QUIRE_PYTHON" -m ruff check && "$QUIRE_PYTHON" -m mypy
}

# clang-tidy cannot read CUDA 13's headers. Instead, the build makes every warning of nvcc an error.
lint_cuda() {
  if has_cuda; then build_targets quire_backend; else say "No CUDA Toolkit: .cu files are not checked."; fi
}

lint_tidy() {
  build_targets all && "$QUIRE_PYTHON" scripts/tidy.py "$(llvm_tool clang-tidy 22 19)" "$(job_count)"
}

# run_linters [format|shell|python|cuda|tidy]...
run_linters() {
  (($#)) || set -- format shell python cuda tidy
  local name failed=()
  for name in "$@"; do
    declare -F "lint_$name" >/dev/null || fail "There is no linter '$name'; see ./dev help."
    say "Lint: $name"
    "lint_$name" || failed+=("$name")
  done
  ((${#failed[@]} == 0)) || fail "Lint failed: ${failed[*]}"
  say "Lint passed in $SECONDS s."
}
