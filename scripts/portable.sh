# The toolchain of the portable wheels and the GPU bundle. Source it after common.sh.
# shellcheck shell=bash disable=SC2154

toolchain=$root/build/toolchain

install_toolchain() {
  [[ $(uname -m) == x86_64 ]] || die "the portable build is for x86-64, and this is $(uname -m)"
  install_packages cmake ninja-build ccache make autoconf automake libtool
  install_python_tools
  install_conda "$toolchain/conda" --file "$root/packaging/toolchain.txt"
  # With this file, conda's compiler writes its own folder into the run path of all that it links.
  rm -f "$toolchain"/conda/lib/gcc/*/*/specs
  install_cuda_12
  # Only their headers are used, so these come without the gigabyte that they depend on. NCCL takes
  # the settings of an older header than its own.
  install_conda "$toolchain/cublas" --no-deps libcublas-dev=12.9
  install_conda "$toolchain/nccl" --no-deps nccl=2.22
  build_libraries all
}

# Usage: build_libraries TARGET
build_libraries() {
  say "Building in build/toolchain/libraries: $1"
  cmake -S "$root/packaging/libraries" -B "$toolchain/build" -G Ninja --log-level=NOTICE \
    --toolchain "$root/packaging/toolchain.cmake" "-DCMAKE_INSTALL_PREFIX=$toolchain/libraries" \
    "-DTOWPATH_SOURCES=$toolchain/sources" >&2
  quietly cmake --build "$toolchain/build" --parallel "$(nproc)" --target "$1"
}

# Usage: install_python VERSION
install_python() { install_conda "$toolchain/python$1" "python=$1"; }

# Usage: build_portable_wheel PYTHON_VERSION FOLDER
# Builds the wheel for that Python, and has auditwheel check it and tag it into FOLDER.
build_portable_wheel() {
  local untagged=$root/build/portable-wheel$1/dist abi=()
  # nanobind's stable ABI starts at 3.12.
  [[ $1 == 3.11 ]] || abi=(-C "wheel.py-api=cp${1/./}")
  install_python "$1"
  say "Building the portable wheel for Python $1"
  rm -rf "$untagged"
  CMAKE_TOOLCHAIN_FILE=$root/packaging/toolchain.cmake quietly "$venv/bin/uv" build --wheel \
    --python "$toolchain/python$1/bin/python" --build-constraints "$root/tests/requirements.txt" \
    -C "build-dir=build/portable-wheel$1" "${abi[@]}" -o "$untagged" "$root"
  PATH=$venv/bin:$PATH quietly auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w "$2" \
    "$untagged"/*.whl
}

# Fills build/gpu-bundle with `run`, and an archive of the GPU tests and the package that they need.
build_gpu_bundle() {
  local bundle=$root/build/gpu-bundle contents=$root/build/portable/contents program mib max_mib=56
  local programs=(cuda_tests gpu_peer gpu_tests transport_tests) wheels=$root/build/portable/wheel
  local -x TOWPATH_GRPC=OFF
  install_toolchain
  build portable --target "${programs[@]}"
  rm -rf "$bundle" "$contents" "$wheels"
  build_portable_wheel 3.12 "$wheels"
  mkdir -p "$bundle" "$contents/bin"
  "$venv/bin/python" -m zipfile --extract "$wheels"/*.whl "$contents/site-packages"
  chmod +x "$contents/site-packages/towpath/towpath"
  ln -s ../site-packages/towpath/towpath "$contents/bin/towpath"
  for program in "${programs[@]}"; do
    "$toolchain/conda/bin/x86_64-conda-linux-gnu-strip" -o "$contents/bin/$program" \
      "$root/build/portable/bin/$program"
  done
  (cd "$root" && cp --parents pyproject.toml tests/conftest.py tests/support/processes.py \
    tests/gpu/test_*.py "$contents")
  tar -czf "$bundle/contents.tar.gz" -C "$contents" .
  cp "$root/tests/gpu/run.py" "$bundle/run"
  mib=$(du -sm --apparent-size "$bundle" | cut -f1)
  ((mib <= max_mib)) || die "build/gpu-bundle has $mib MiB, and may have $max_mib"
  say "build/gpu-bundle has $mib MiB. Copy it to a machine with a GPU, and start its \`run\` there."
}
