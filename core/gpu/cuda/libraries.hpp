#pragma once

#include <towpath/core/gpu/cuda/driver.hpp>

// The libraries above the driver. Each is loaded on first use, and a build without its header has
// only the reason.
namespace towpath::gpu::cuda {

/// One stream's matrix products. Its context is current during each call.
class multiplier {
public:
  virtual ~multiplier() = default;
  virtual status multiply(const matrix_product& product, CUstream queue) = 0;
};

status check_cublas();
result<std::unique_ptr<multiplier>> make_multiplier(device& owner);

status check_nccl();
result<std::vector<std::byte>> new_nccl_id();
result<std::unique_ptr<communicator>> connect_nccl(const context& gpu,
                                                   std::span<const std::byte> id, int rank);

status check_cufile();
result<std::unique_ptr<direct_file>> open_cufile(const context& gpu, int descriptor);
result<memory> register_with_cufile(const context& gpu, const memory& buffer);

inline error built_without(const char* what) {
  return fail(errc::no_capable_backend, "this build has no {}: its header was not found", what);
}

inline CUstream stream_of(std::uintptr_t handle) {
  return reinterpret_cast<CUstream>(pointer_to(handle));
}

} // namespace towpath::gpu::cuda
