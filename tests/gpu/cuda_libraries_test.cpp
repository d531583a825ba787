// What can be known of the real libraries without a GPU.

#include <support/gpus.hpp>

#include <towpath/core/gpu/cuda/driver.hpp>

#include <iostream>

namespace towpath::test {
namespace {

/// A library comes with its header, so only a build without that may go without it.
void check_loads(gpu::library library) {
  const auto loaded = gpu::make_cuda_platform()->check(library);
  if (!loaded && loaded.error().message.starts_with("this build has no"))
    std::cout << "SKIPPED cuda_libraries_test: " << loaded.error().message << '\n';
  else
    BOOST_CHECK_MESSAGE(loaded, loaded.error().message);
}

} // namespace

BOOST_AUTO_TEST_SUITE(cuda_libraries_test)

BOOST_AUTO_TEST_CASE(driver_has_every_function_that_is_bound) {
  // The toolkit's stub has the driver's symbols, and goes by the driver's name once it is loaded.
  BOOST_REQUIRE(wants_real_gpu() || ::dlopen(TOWPATH_CUDA_STUB, RTLD_NOW) != nullptr);
  must(load_table<gpu::cuda::driver>());
}

BOOST_AUTO_TEST_CASE(nccl_has_every_function_that_is_bound) {
  check_loads(gpu::library::nccl);
}

BOOST_AUTO_TEST_CASE(cublas_has_every_function_that_is_bound) {
  check_loads(gpu::library::cublas);
}

BOOST_AUTO_TEST_CASE(cufile_has_every_function_that_is_bound) {
  check_loads(gpu::library::cufile);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
