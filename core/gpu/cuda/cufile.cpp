#include <towpath/core/gpu/cuda/libraries.hpp>

#if __has_include(<cufile.h>)

#include <cufile.h>

namespace towpath::gpu::cuda {
namespace {

struct cufile {
  shared_library library{"libcufile.so.0"};
  TOWPATH_SYMBOL(cuFileHandleRegister);
  TOWPATH_SYMBOL(cuFileHandleDeregister);
  TOWPATH_SYMBOL(cuFileRead);
  TOWPATH_SYMBOL(cuFileWrite);
};

/// Minus one is a fault of the file system, and any other negative number one of cuFile's own.
std::int64_t as_count(ssize_t outcome) {
  return outcome >= 0 ? outcome : outcome == -1 && errno > 0 ? -errno : -EIO;
}

class cufile_file final : public direct_file {
public:
  cufile_file(const cufile& api, const context& gpu, CUfileHandle_t handle)
      : api_(api), gpu_(gpu), handle_(handle) {}

  ~cufile_file() override { api_.cuFileHandleDeregister(handle_); }

  std::int64_t read(std::span<std::byte> into, std::uint64_t offset) override {
    const context::entered cuda{gpu_};
    return as_count(
        api_.cuFileRead(handle_, into.data(), into.size(), static_cast<off_t>(offset), 0));
  }

  std::int64_t write(std::span<const std::byte> from, std::uint64_t offset) override {
    const context::entered cuda{gpu_};
    return as_count(
        api_.cuFileWrite(handle_, from.data(), from.size(), static_cast<off_t>(offset), 0));
  }

private:
  const cufile& api_;
  context gpu_;
  CUfileHandle_t handle_;
};

} // namespace

status check_cufile() {
  TOWPATH_CHECK(load_table<cufile>());
  return {};
}

result<std::unique_ptr<direct_file>> open_cufile(const context& gpu, int descriptor) {
  TOWPATH_TRY(api, load_table<cufile>());
  const context::entered cuda{gpu};
  // The first registration opens the driver, unless the engine has. It is never closed.
  CUfileDescr_t file{.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle = {.fd = descriptor}};
  CUfileHandle_t handle = nullptr;
  if (const auto outcome = api->cuFileHandleRegister(&handle, &file);
      outcome.err != CU_FILE_SUCCESS)
    return fail(errc::no_capable_backend, "cuFile cannot use the file: {}",
                cufileop_status_error(outcome.err));
  return std::unique_ptr<direct_file>{std::make_unique<cufile_file>(*api, gpu, handle)};
}

} // namespace towpath::gpu::cuda

#else

namespace towpath::gpu::cuda {

status check_cufile() {
  return built_without("cuFile");
}

result<std::unique_ptr<direct_file>> open_cufile(const context&, int) {
  return check_cufile().error();
}

} // namespace towpath::gpu::cuda

#endif
