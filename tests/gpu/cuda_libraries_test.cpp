// What can be known of the real libraries without a GPU.

#include <support/checks.hpp>

#include <towpath/core/gpu/cuda/driver.hpp>

#include <iostream>

namespace towpath::test {

BOOST_AUTO_TEST_SUITE(cuda_libraries_test)

BOOST_AUTO_TEST_CASE(each_has_every_function_that_is_bound) {
  // The toolkit's stub has the driver's symbols, and goes by the driver's name once it is loaded.
  ::dlopen(TOWPATH_CUDA_STUB, RTLD_NOW);
  const auto platform = gpu::make_cuda_platform();
  const auto driver = gpu::cuda::load_table<gpu::cuda::driver>();
  for (const auto& loaded :
       {driver ? status{} : driver.error(), platform->check(gpu::library::nccl),
        platform->check(gpu::library::cublas), platform->check(gpu::library::cufile)}) {
    const auto& reason = loaded.error().message;
    BOOST_CHECK_MESSAGE(reason.find("lacks") == std::string::npos, reason);
    if (!loaded)
      std::cout << "SKIPPED cuda_libraries_test, in part: " << reason << '\n';
  }
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
