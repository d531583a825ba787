# Shared by the scripts. Progress goes to stderr, so that stdout is the program's alone.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build/venv

build_packages=(g++ cmake ninja-build ccache libspdlog-dev libfmt-dev libssl-dev
  libsodium-dev libxxhash-dev libcli11-dev libtomlplusplus-dev nlohmann-json3-dev libboost-test-dev
  libibverbs-dev liburing-dev libcurl4-openssl-dev libpugixml-dev prometheus-cpp-dev robin-map-dev)

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

# Runs a command whose output matters only if it fails. Some tools' own quiet modes hide errors too.
quietly() {
  local said
  said=$("$@" 2>&1 </dev/null) || die "${1##*/} failed, and said:"$'\n'"$said"
}

# Installs those of the Debian packages that are missing, as far as this system allows. It says what
# it could not install, and CMake then names any library that the build cannot do without.
install_packages() {
  local package missing=() offered=() as_root=()
  command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || return 0
  for package in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  if ! command -v "${as_root[0]:-true}" >/dev/null ||
    ! "${as_root[@]}" apt-get update -qq >&2 </dev/null; then
    say "These packages are missing, and this user cannot install them: ${missing[*]}"
    return
  fi
  for package in "${missing[@]}"; do
    if is_offered "$package"; then offered+=("$package"); else say "This system has no package $package"; fi
  done
  ((${#offered[@]})) || return 0
  say "Installing with ${as_root[*]:+sudo }apt-get: ${offered[*]}"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${offered[@]}" >&2 </dev/null
}

# Usage: is_offered PACKAGE [START_OF_VERSION]
is_offered() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) == *"Candidate: "${2:-[0-9]}* ]]; }

install_build_packages() {
  [[ ${TOWPATH_GRPC:-OFF} != ON ]] || build_packages+=(libgrpc-dev libprotozero-dev)
  install_packages "${build_packages[@]}"
  # Where there is no such package, CMake builds that version from its source.
  if [[ ! -d /usr/include/caf ]] && is_offered libcaf-dev 0.17.6; then install_packages libcaf-dev; fi
  local program missing=()
  for program in "${CXX:-c++}" cmake ninja flock; do
    command -v "$program" >/dev/null || missing+=("$program")
  done
  ((${#missing[@]} == 0)) ||
    die "building Towpath needs these programs, which are not on PATH: ${missing[*]}; see docs/install.md"
  # An older CMake would complain only of the presets' format.
  local version
  version=$(cmake --version | grep -om1 '[0-9][0-9.]*')
  printf '3.25\n%s\n' "$version" | sort -VC ||
    die "building Towpath needs CMake 3.25 or later, and this is $version; \`pip install cmake\` has one"
  install_cufile
}

# Usage: install_conda FOLDER ARGS...
# Keeps FOLDER in step with the conda-forge packages that ARGS name, directly or by --file.
install_conda() {
  local folder=$1 word wanted
  shift
  wanted=$(for word; do if [[ -f $word ]]; then sed '/^#/d' "$word"; elif [[ $word != -* ]]; then echo "$word"; fi; done)
  [[ -f $folder/wanted && $(<"$folder/wanted") == "$wanted" ]] && return
  command -v micromamba >/dev/null ||
    die "this needs packages from conda-forge, and micromamba is not on PATH; see https://mamba.readthedocs.io"
  say "Installing with micromamba into ${folder#"$root"/}: ${wanted//$'\n'/ }"
  rm -rf "$folder"
  quietly micromamba create -y -p "$folder" -c conda-forge "$@"
  echo "$wanted" >"$folder/wanted"
}

install_cuda_12() { install_conda "$root/build/toolchain/cuda" --file "$root/packaging/cuda.txt"; }

# For GPUDirect Storage, where a CUDA toolkit came without it. It is optional, so it may fail.
install_cufile() {
  local nvcc version
  nvcc=$(command -v nvcc) && command -v micromamba >/dev/null || return 0
  [[ -f $(dirname "$(readlink -f "$nvcc")")/../include/cufile.h || -d $root/build/cufile ]] && return
  version=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
  say "Installing with micromamba into build/cufile: libcufile-dev"
  micromamba create -q -y -p "$root/build/cufile" -c conda-forge libcufile-dev \
    "cuda-version=$version" >&2 </dev/null || say "Building without GPUDirect Storage"
}

# Keeps build/venv in step with tests/requirements.txt.
install_python_tools() {
  local wanted=$root/tests/requirements.txt
  cmp -s "$wanted" "$venv/requirements.txt" && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  say "Installing with pip into build/venv: $(tr '\n' ' ' <"$wanted")"
  python3 -m venv "$venv" >&2
  "$venv/bin/pip" install -q --disable-pip-version-check -r "$wanted" >&2
  cp "$wanted" "$venv/requirements.txt"
}

# The S3 tests start this server. Without it they are skipped by name.
install_minio() {
  [[ -x $root/build/minio/bin/minio ]] || command -v minio >/dev/null && return
  if ! command -v micromamba >/dev/null; then
    say "Neither minio nor micromamba is on PATH, so the S3 tests will be skipped"
    return
  fi
  say "Installing with micromamba into build/minio: minio-server"
  micromamba create -q -y -p "$root/build/minio" -c conda-forge minio-server >&2 </dev/null
}

# The programs of tests/deploy. A test whose program is missing is skipped by name.
install_deploy_tools() {
  install_packages curl nftables
  if command -v micromamba >/dev/null; then
    install_conda "$root/build/toolchain/kubernetes" --file "$root/packaging/kubernetes.txt"
  fi
  unpack_prometheus || say "Without Prometheus, the tests of the rules and the dashboard will be skipped"
}

# Installing Debian's package would start a server on this machine, and conda-forge's has no promtool.
unpack_prometheus() (
  local folder=$root/build/toolchain/prometheus package packages=(prometheus)
  [[ ! -x $folder/usr/bin/promtool ]] && ! command -v promtool >/dev/null || return 0
  is_offered prometheus || return
  # From Debian 13 on, it is a package of its own.
  if is_offered promtool; then packages+=(promtool); fi
  say "Unpacking into build/toolchain/prometheus: ${packages[*]}"
  mkdir -p "$folder" && cd "$folder" || return
  quietly apt-get download "${packages[@]}"
  for package in ./*.deb; do dpkg-deb -x "$package" . && rm "$package" || return; done
)

# Builds the wheel into build/dist, and installs it into build/venv.
install_wheel() {
  [[ -f $("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    install_packages python3-dev
  say "Building the wheel"
  rm -rf "$root/build/dist"
  "$venv/bin/pip" wheel -q --disable-pip-version-check --no-build-isolation --no-deps \
    -w "$root/build/dist" "$root" >&2
  "$venv/bin/pip" install -q --disable-pip-version-check --force-reinstall "$root"/build/dist/*.whl >&2
}

# Usage: install_environment FOLDER NAME
# Makes build/engines/NAME, with the wheel, pytest and FOLDER/requirements.txt. The packages in
# FOLDER/without-dependencies.txt come alone, since theirs are for GPUs.
install_environment() {
  local folder=$1 target=$root/build/engines/$2
  local install=("$venv/bin/uv" pip install -q --python "$target")
  say "Installing with uv into build/engines/$2: $(sed '/^#/d' "$folder"/*.txt | tr '\n' ' ')"
  "$venv/bin/uv" venv -q --allow-existing --python "${TOWPATH_ENGINE_PYTHON:-$venv/bin/python}" \
    "$target" >&2
  "${install[@]}" pytest pytest-timeout numpy -r "$folder/requirements.txt" >&2
  if [[ -f $folder/without-dependencies.txt ]]; then
    "${install[@]}" --no-deps -r "$folder/without-dependencies.txt" >&2
  fi
  "${install[@]}" --link-mode=copy --reinstall --no-cache --no-index \
    --find-links "${TOWPATH_WHEELS:-$root/build/dist}" towpath >&2
}

# Usage: build PRESET [ARGS for cmake --build]
build() (
  local preset=$1
  shift
  cd "$root" || exit
  mkdir -p build
  # Two scripts at once, as with a node and its client, must not build over each other.
  exec 9>"build/$preset.lock"
  flock 9
  if [[ ! -f build/$preset/build.ninja || -v TOWPATH_WERROR || -v TOWPATH_GRPC ]]; then
    cmake --preset "$preset" --log-level=WARNING "-DTOWPATH_WERROR=${TOWPATH_WERROR:-OFF}" \
      "-DTOWPATH_GRPC=${TOWPATH_GRPC:-OFF}" >&2 || exit
  fi
  cmake --build --preset "$preset" --parallel "$(nproc)" "$@" >&2
) </dev/null
