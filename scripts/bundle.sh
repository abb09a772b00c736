# Gathers what has been built into bundle/, which runs on any Linux host whose C library is as new
# as this one's.
# shellcheck shell=bash

# Whether `part` is among the names that follow it. No names at all stand for every part.
is_chosen() {
  local part=$1
  shift
  [[ $# -eq 0 || " $* " == *" $part "* ]]
}

# Copies the libraries that these programs load. The C library must match the host's loader, and
# the driver its kernel, so those stay behind.
bundle_libraries() {
  ldd "$@" | awk '$2 == "=>" && $3 ~ /^\// { print $1, $3 }' | sort -uk1,1 |
    grep -Ev '^(lib(c|m|dl|rt|pthread|resolv|util|cuda)\.so|\S*ld-linux)' |
    while read -r name path; do strip --strip-unneeded -o "bundle/lib/$name" "$path"; done
}

bundle_python() {
  cmake --install build --component python --prefix bundle/python --strip >/dev/null
  ln -sf ../../../lib/libquire.so.0 bundle/python/quire/lib/  # One copy of the kernels will do.
}

# make_bundle [TARGET...]
make_bundle() {
  rm -rf bundle
  mkdir -p bundle/lib bundle/tests/bin bundle/bench/bin
  local program programs=(build/quire)
  for program in build/{tests,bench}/bin/*; do
    if [[ -f $program ]] && is_chosen "${program##*/}" "$@"; then programs+=("$program"); fi
  done
  if [[ -e build/lib/libquire.so.0 ]] &&
    { is_chosen quire_c "$@" || is_chosen quire_python "$@"; }; then
    programs+=(build/lib/libquire.so.0)
    ln -s libquire.so.0 bundle/lib/libquire.so
    cp -r capi/include bundle/
  fi
  for program in "${programs[@]}"; do strip -o "bundle/${program#build/}" "$program"; done
  bundle_libraries "${programs[@]}"
  if compgen -G 'build/python/quire/_native*.so' >/dev/null && is_chosen quire_python "$@"; then
    bundle_python
  fi
  cp LICENSE bundle/
  say "bundle/ takes $(du -sm bundle | cut -f1) MiB:" "$(cd bundle && echo *)"
}
