# Sourced by the scripts in utils/ and bench/: where things are, and how to
# install what is missing.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
cache=${QUANT_PEFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/quant-peft}
venv=$cache/venv
# Counted now, since nproc obeys OMP_NUM_THREADS.
cores=$(OMP_NUM_THREADS='' nproc)
llvm=${QUANT_PEFT_LLVM:-/usr/lib/llvm-22}

export PYTHONPATH=$root/python${PYTHONPATH:+:$PYTHONPATH}
# Lets checkouts share objects.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime

# need_packages NAME...: installs Debian packages. Elsewhere, or with an LLVM of
# your own in QUANT_PEFT_LLVM, bring their equivalents yourself.
need_packages() {
  if [[ -n ${QUANT_PEFT_LLVM:-} ]] || ! command -v apt-get >/dev/null; then
    return
  fi
  local name missing=() sudo=()
  for name in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) != installed ]]; then
      missing+=("$name")
    fi
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_toolchain() {
  need_packages ccache clang-22 cmake g++ libeigen3-dev liblld-22-dev \
    libmlir-22-dev libxxhash-dev libzstd-dev lld-22 llvm-22-dev llvm-22-tools \
    mlir-22-tools ninja-build nlohmann-json3-dev zlib1g-dev
}

# configure ARGUMENT...: runs CMake with that toolchain.
configure() {
  cmake -S "$root" --log-level=WARNING "$@" \
    -DCMAKE_PREFIX_PATH="$llvm" \
    -DCMAKE_C_COMPILER="$llvm/bin/clang" \
    -DCMAKE_CXX_COMPILER="$llvm/bin/clang++" \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" >&2
}

# need_python SET...: installs utils/requirements/SET.txt into the environment.
need_python() {
  if [[ ! -x $venv/bin/pip ]]; then
    need_packages python3 python3-venv ca-certificates
    python3 -m venv "$venv"
  fi
  local set list
  for set in "$@"; do
    list=$root/utils/requirements/$set.txt
    if ! cmp -s "$list" "$venv/$set.installed"; then
      echo "Installing the Python packages for $set" >&2
      "$venv/bin/pip" install --quiet --requirement "$list" >&2
      cp "$list" "$venv/$set.installed"
    fi
  done
}

# need_cuda: sets CUDA_HOME to a folder with ptxas and libdevice, which come from
# NVIDIA's wheels if there is no CUDA Toolkit.
need_cuda() {
  if [[ -z ${CUDA_HOME:-} && -x /usr/local/cuda/bin/ptxas ]]; then
    export CUDA_HOME=/usr/local/cuda
  elif [[ -z ${CUDA_HOME:-} ]]; then
    need_python cuda
    CUDA_HOME=$(echo "$venv"/lib/python3*/site-packages/nvidia/cu13)
    export CUDA_HOME
  fi
}

# need_gpu: falls back to the emulator if no GPU is there or chosen.
need_gpu() {
  if [[ " $* " =~ \ --gpu[\ =]sm_([0-9]+) ]]; then
    export QUANT_PEFT_EMULATED_CHIP=${BASH_REMATCH[1]}
  fi
  if [[ -z ${QUANT_PEFT_CUDA_DRIVER:-} ]] && ! nvidia-smi -L &>/dev/null; then
    export QUANT_PEFT_CUDA_DRIVER=$build/test/libQuantPeftEmulator.so
  fi
}
