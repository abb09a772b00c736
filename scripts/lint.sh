# The formatter, the linters and the type checker.
# shellcheck shell=bash

# The files that git tracks or would track, among those that match these patterns.
sources() {
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    [[ ! -f $file ]] || echo "$file"
  done
}

# Debian gives these programs a version in their names, and conda-forge does not.
llvm_tool() { command -v "$1-19" || command -v "$1"; }

format_sources() {
  sources '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs "$(llvm_tool clang-format)" -i
  "$QUIRE_PYTHON" -m ruff format
}

lint_format() {
  sources '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs "$(llvm_tool clang-format)" --dry-run --Werror
}

lint_shell() { sources dev .ci/run '*.sh' 'tests/*/run' | xargs shellcheck -x -e SC1091; }

lint_python() {
  "$QUIRE_PYTHON" -m ruff format --check && "$QUIRE_PYTHON" -m ruff check && "$QUIRE_PYTHON" -m mypy
}

# clang-tidy cannot read CUDA 13's headers. Instead, the build makes every warning of nvcc an error.
lint_cuda() {
  if has_cuda; then build_targets quire_backend; else say "No CUDA Toolkit: .cu files are not checked."; fi
}

# Prints a stamp and a source for each C++ file that has not passed since it was last compiled,
# which it is whenever one of its headers changes. The largest come first, to balance the cores.
untidy_sources() {
  local object file
  sed -n "s|.* -o \(.*\.o\) -c $PWD/\(.*\.cc\)\".*|\1 \2|p" build/compile_commands.json |
    sort -uk2,2 | while read -r object file; do
    if [[ $file != build/* && $file != .deps/* && -f build/$object ]] &&
      [[ build/$object -nt build/$object.tidy || .clang-tidy -nt build/$object.tidy ]]; then
      echo "$(stat -c %s "build/$object") build/$object.tidy $file"
    fi
  done | sort -rn | cut -d' ' -f2-
}

lint_tidy() {
  build_targets all || return
  # shellcheck disable=SC2016  # The inner shell expands these.
  untidy_sources | xargs -r -n2 -P"$(job_count)" sh -c '"$0" -p build --quiet "$2" && touch "$1"' \
    "$(llvm_tool clang-tidy)" 2> >(grep -v 'warnings\? generated' >&2)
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
