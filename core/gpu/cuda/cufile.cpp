#include <towpath/core/gpu/cuda/libraries.hpp>
#include <towpath/core/os/per_process.hpp>

#if __has_include(<cufile.h>)

#include <cufile.h>

#include <map>
#include <mutex>

namespace towpath::gpu::cuda {
namespace {

struct cufile {
  shared_library library{"libcufile.so.0"};
  TOWPATH_SYMBOL(cuFileHandleRegister);
  TOWPATH_SYMBOL(cuFileHandleDeregister);
  TOWPATH_SYMBOL(cuFileBufRegister);
  TOWPATH_SYMBOL(cuFileBufDeregister);
  TOWPATH_SYMBOL(cuFileRead);
  TOWPATH_SYMBOL(cuFileWrite);
};

/// cuFile knows a registered buffer only by its first address, so a call gives that and an offset.
class registered_buffers {
public:
  static registered_buffers& all() {
    return per_process<registered_buffers>([] { return std::make_unique<registered_buffers>(); });
  }

  void add(const memory& buffer) {
    const std::lock_guard lock{mutex_};
    starts_[buffer.start + buffer.size] = buffer.start;
  }

  void remove(const memory& buffer) {
    const std::lock_guard lock{mutex_};
    starts_.erase(buffer.start + buffer.size);
  }

  std::pair<void*, off_t> base_and_offset(const std::byte* bytes) {
    const auto where = address_of(bytes);
    const std::lock_guard lock{mutex_};
    const auto found = starts_.upper_bound(where);
    const auto base = found == starts_.end() ? where : std::min(where, found->second);
    return {pointer_to(base), static_cast<off_t>(where - base)};
  }

private:
  std::mutex mutex_;
  /// By their ends.
  std::map<address, address> starts_;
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
    const auto [base, skipped] = registered_buffers::all().base_and_offset(into.data());
    return as_count(
        api_.cuFileRead(handle_, base, into.size(), static_cast<off_t>(offset), skipped));
  }

  std::int64_t write(std::span<const std::byte> from, std::uint64_t offset) override {
    const context::entered cuda{gpu_};
    const auto [base, skipped] = registered_buffers::all().base_and_offset(from.data());
    return as_count(
        api_.cuFileWrite(handle_, base, from.size(), static_cast<off_t>(offset), skipped));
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

result<memory> register_with_cufile(const context& gpu, const memory& buffer) {
  TOWPATH_TRY(api, load_table<cufile>());
  const context::entered cuda{gpu};
  if (const auto outcome = api->cuFileBufRegister(pointer_to(buffer.start), buffer.size, 0);
      outcome.err != CU_FILE_SUCCESS)
    return fail(errc::io, "cuFile cannot register a buffer: {}",
                cufileop_status_error(outcome.err));
  registered_buffers::all().add(buffer);
  const auto release = [functions = api, gpu, buffer](void*) {
    const context::entered releasing{gpu};
    registered_buffers::all().remove(buffer);
    functions->cuFileBufDeregister(pointer_to(buffer.start));
  };
  return memory{buffer.start, buffer.size, {nullptr, release}};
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

result<memory> register_with_cufile(const context&, const memory&) {
  return check_cufile().error();
}

} // namespace towpath::gpu::cuda

#endif
