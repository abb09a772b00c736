# Installs what the other steps need: from apt where that is possible, and otherwise from
# conda-forge into .deps/conda. Python packages go into .deps/venv.
# shellcheck shell=bash

declare -A apt_packages=(
  [build]="g++ cmake ninja-build pkg-config ccache mold libabsl-dev libcli11-dev libgmock-dev
           libgrpc++-dev libgtest-dev libhwy-dev libicu-dev libprotobuf-dev libre2-dev
           libspdlog-dev libssl-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler
           protobuf-compiler-grpc zlib1g-dev"
  [test]="golang-go openssl patchelf python3-dev python3-venv qemu-user"
  [lint]="clang-format-19 clang-tidy shellcheck"
)
declare -A conda_packages=(
  [build]="gxx=13 cmake ninja pkg-config ccache cli11 gmock gtest icu libabseil libgrpc libhwy
           libprotobuf nlohmann_json prometheus-cpp re2 spdlog zlib"
  [test]="go openssl patchelf pip python=3.12"
  [lint]="clang-format-19 clang-tools=22 shellcheck"
)

as_root() {
  if ((EUID == 0)); then "$@"; else sudo -n "$@"; fi
}

# Older releases lack some of the libraries, or their CMake packages.
apt_is_recent() {
  command -v apt-cache >/dev/null || return 1
  local release
  release=$(. /etc/os-release && echo "${ID:-}:${VERSION_ID:-}")
  [[ ! $release =~ ^(debian:(9|10|11)|ubuntu:(1[0-9]|2[0-3])\..*)$ ]]
}

# From release 21 on, clang-tidy skips system headers and is several times as fast.
apt_tidy() {
  if apt-cache show clang-tidy-22 &>/dev/null; then echo clang-tidy-22; else echo clang-tidy-19; fi
}

missing_from_apt() {
  local package
  for package in ${apt_packages[$1]}; do
    [[ $package != clang-tidy ]] || package=$(apt_tidy)
    dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || echo "$package"
  done
}

install_from_apt() {
  local missing
  [[ $(missing_from_apt "$1") ]] || return 0
  as_root apt-get update -qq
  mapfile -t missing < <(missing_from_apt "$1")
  say "Installing from apt: ${missing[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

install_from_conda() {
  local prefix=$PWD/.deps/conda stamp=.deps/conda/.quire-$1 packages client verb=install
  if [[ $(cat "$stamp" 2>/dev/null) != "${conda_packages[$1]}" ]]; then
    client=$(command -v micromamba mamba conda | head -1) || true
    [[ $client ]] || fail "apt cannot install the $1 packages here, and there is no conda client." \
      "Run this as root, or put micromamba (one file; see mamba.readthedocs.io) on the PATH."
    read -rd '' -a packages <<<"${conda_packages[$1]}" || true
    say "Installing from conda-forge into .deps/conda: ${packages[*]}"
    [[ -d $prefix/conda-meta ]] || verb=create
    CONDA_PKGS_DIRS=$PWD/.deps/packages "$client" "$verb" --yes --quiet --prefix "$prefix" \
      --override-channels --channel conda-forge "${packages[@]}"
    echo "${conda_packages[$1]}" >"$stamp"
  fi
  # Its libraries need its compiler and C++ library, so nothing of the system's is mixed in.
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix CC=$prefix/bin/gcc CXX=$prefix/bin/g++
  export CUDAHOSTCXX=$CXX PKG_CONFIG_PATH=$prefix/lib/pkgconfig
}

# require build|test|lint
require() {
  local source=${QUIRE_DEPS:-}
  if [[ ! $source ]]; then
    source=conda
    if [[ ! -d .deps/conda ]] && apt_is_recent; then
      if [[ ! $(missing_from_apt "$1") ]] || as_root true 2>/dev/null; then source=apt; fi
    fi
  fi
  case $source in
    apt) install_from_apt "$1" ;;
    conda)
      # A build that was configured with the system's compiler cannot go on with another.
      [[ -d .deps/conda ]] || rm -f build/CMakeCache.txt build/build.ninja
      [[ $1 == build ]] || install_from_conda build
      install_from_conda "$1"
      ;;
    none) ;;
    *) fail "QUIRE_DEPS is '$source'; use apt, conda or none." ;;
  esac
}

# Debian and Ubuntu have no grpcurl. Without a conda client either, its tests say that they skipped.
require_grpcurl() {
  local client
  client=$(command -v micromamba mamba conda | head -1) || true
  if [[ ${QUIRE_DEPS:-} == none || ! $client || -x .deps/grpcurl/bin/grpcurl ]]; then return; fi
  command -v grpcurl >/dev/null || CONDA_PKGS_DIRS=$PWD/.deps/packages "$client" create --yes --quiet \
    --prefix "$PWD/.deps/grpcurl" --override-channels --channel conda-forge grpcurl >/dev/null ||
    say "grpcurl did not install, so its tests will be skipped."
}

# Sets QUIRE_PYTHON to an interpreter that has the packages of scripts/requirements.txt. One that
# the caller names is used as it is.
require_python() {
  [[ ! ${QUIRE_PYTHON:-} ]] || return 0
  export QUIRE_PYTHON=$PWD/.deps/venv/bin/python
  cmp -s scripts/requirements.txt .deps/venv/requirements.txt && return
  say "Installing Python packages into .deps/venv. With PyTorch they take about 6 GB."
  [[ -x .deps/venv/bin/pip ]] || python3 -m venv .deps/venv
  "$QUIRE_PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile \
    -r scripts/requirements.txt
  cp scripts/requirements.txt .deps/venv/
}
