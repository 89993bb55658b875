# shellcheck shell=bash
# What the commands in this folder share: installing what is missing, and configuring and building under build/.
# All of it writes to standard error, so a command's own output stays clean.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shardwright
dlpack_include=$cache/dlpack/include

say() { echo "$*" >&2; }

# Installs those of the Debian packages that are missing. Fails if it cannot.
need_packages() {
  local missing=() package as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu; assuming that the equivalents of these are installed: $*"
    return 0
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2 &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# need_python NAME REQUIREMENTS: a virtual environment in the user's cache, brought up to date when the file changes.
need_python() {
  local home=$cache/$1
  cmp -s "$2" "$home/requirements.txt" && return 0
  say "Installing $(tr '\n' ' ' <"$2")into $home"
  need_packages python3-venv && python3 -m venv "$home" >&2 && "$home/bin/pip" install -q -r "$2" >&2 &&
    cp "$2" "$home/requirements.txt"
}

# Meson comes from PyPI, since the distributions' versions miss header changes in CUDA sources.
need_build_tools() {
  need_packages g++ pkg-config ccache python3 ca-certificates doctest-dev nlohmann-json3-dev libdlpack-dev
  need_python tools "$root/tools/requirements.txt"
  export PATH=$cache/tools/bin:$PATH
}

# need_mpi openmpi|mpich...: with what it takes to make two hosts.
need_mpi() {
  local library packages=(iproute2 util-linux hostname)
  for library in "$@"; do
    [[ $library == mpich ]] && packages+=(libmpich-dev mpich) || packages+=(libopenmpi-dev openmpi-bin)
  done
  need_packages "${packages[@]}"
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) && return 0
  say "$output"
  return 1
}

# configure NAME [MESON OPTION...]
configure() {
  local folder=$root/build/$1 state
  shift
  set -- -Ddeveloper=enabled "$@"
  [[ ! -d $dlpack_include ]] || set -- -Dtool_cache="$cache" "$@"
  # An optional library that has been installed since must be found.
  state="$* $(for library in ompi-c mpich libxxhash openblas; do pkg-config --modversion $library 2>/dev/null || echo none; done)"
  [[ -f $folder/build.ninja && $(cat "$folder/options" 2>/dev/null) == "$state" ]] && return 0
  mkdir -p "$folder"
  quietly meson setup --reconfigure "$@" "$folder" "$root"
  echo "$state" >"$folder/options"
}

# build NAME TARGET...
build() {
  say "Building ${*:2}"
  quietly meson compile -C "$root/build/$1" -j "$(nproc)" "${@:2}"
}

# The build that tools/test and tools/conformance share. A user's newer compiler may have warnings of its own, so they are
# errors only in CI.
configure_tests() { configure test -Doptimization=1 -Dwerror="$([[ -n ${CI-} ]] && echo true || echo false)"; }

# Thinned sweeps choose their cases by a seed, which comes from the commit unless the caller has set it.
choose_seed() {
  local commit
  commit=$(git -C "$root" rev-parse HEAD 2>/dev/null) || commit=0
  export SHARDWRIGHT_TEST_SEED=${SHARDWRIGHT_TEST_SEED:-$((16#${commit:0:7}))}
  say "To repeat this run's choice of cases, set SHARDWRIGHT_TEST_SEED=$SHARDWRIGHT_TEST_SEED"
}

# cuobjdump and nvdisasm, which not every CUDA installation has. Fails if they cannot be had.
need_cuda_inspectors() {
  export PATH=$PATH:$cache/cuda-tools/bin
  command -v cuobjdump >/dev/null && command -v nvdisasm >/dev/null && return 0
  command -v micromamba >/dev/null &&
    quietly micromamba create -y -p "$cache/cuda-tools" -c conda-forge cuda-cuobjdump=13.0 cuda-nvdisasm=13.0
}

# DLPack with its versioned form, which Debian 12's lacks. Fails if it cannot be had.
need_versioned_dlpack() {
  [[ -d $dlpack_include ]] && return 0
  command -v micromamba >/dev/null && quietly micromamba create -y -p "$cache/dlpack" -c conda-forge --no-deps dlpack=1.3
}

# Puts distilgpt2.safetensors and distilgpt2.config.json in the user's cache. Fails if they cannot be had.
need_distilgpt2() {
  local file target
  for file in model.safetensors config.json; do
    target=$cache/distilgpt2.${file#model.}
    [[ ! -f $target ]] || continue
    say "Fetching distilgpt2's $file into $cache"
    need_packages curl &&
      curl -fsSL --retry 3 --create-dirs -o "$target.part" "https://huggingface.co/distilbert/distilgpt2/resolve/main/$file" &&
      mv "$target.part" "$target" || return 1
  done
}
