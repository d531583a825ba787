#include <towpath/core/gpu/device.hpp>

// A build with CUDA has no reason to give, and the linter reads this file there too.
#ifndef TOWPATH_NO_CUDA
#define TOWPATH_NO_CUDA ""
#endif

// Stands in for `cuda/` in a build without the toolkit.
namespace towpath::gpu {
namespace {

class absent_platform final : public platform {
public:
  status check(library) override { return reason_; }
  result<std::shared_ptr<device>> open(int) override { return reason_; }

private:
  error reason_{errc::no_capable_backend, "this build has no CUDA: " TOWPATH_NO_CUDA};
};

} // namespace

std::shared_ptr<platform> make_cuda_platform() {
  return std::make_shared<absent_platform>();
}

} // namespace towpath::gpu
