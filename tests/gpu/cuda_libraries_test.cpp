// What can be known of the real libraries without a GPU.

#include <support/gpus.hpp>

#include <towpath/core/gpu/cuda/driver.hpp>

#include <iostream>

namespace towpath::test {

BOOST_AUTO_TEST_SUITE(cuda_libraries_test)

BOOST_AUTO_TEST_CASE(the_driver_has_every_function_that_is_bound) {
  // The toolkit's stub has the driver's symbols, and goes by the driver's name once it is loaded.
  BOOST_REQUIRE(wants_real_gpu() || ::dlopen(TOWPATH_CUDA_STUB, RTLD_NOW) != nullptr);
  must(load_table<gpu::cuda::driver>());
}

BOOST_AUTO_TEST_CASE(each_library_has_every_function_that_is_bound) {
  for (const auto library : {gpu::library::nccl, gpu::library::cublas, gpu::library::cufile}) {
    const auto loaded = gpu::make_cuda_platform()->check(library);
    const auto& reason = loaded.error().message;
    BOOST_CHECK_MESSAGE(reason.find("lacks") == std::string::npos, reason);
    if (!loaded)
      std::cout << "SKIPPED cuda_libraries_test, in part: " << reason << '\n';
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
