// cuFile. Like the real one, it follows no stream, and takes any alignment.

#include "memory.hpp"

#include <cufile.h>
#include <fmt/core.h>

#include <fcntl.h>
#include <sys/stat.h>

namespace towpath::stand_in {
namespace {

struct registered_file {
  /// The caller's, which must stay open.
  int descriptor;
  ino_t inode;
  /// The same file without O_DIRECT.
  unique_fd buffered;
};

auto& files = *new handle_table<registered_file>;

/// By start, the sizes.
auto& buffers = *new std::map<address, std::size_t>;

ino_t inode_of(int descriptor) {
  struct stat facts {};
  return ::fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode) ? facts.st_ino : 0;
}

CUfileError_t file_call(std::string_view function, const std::function<void()>& body) {
  const auto outcome = call(function, needs::context, body);
  return {outcome == CUDA_SUCCESS                                ? CU_FILE_SUCCESS
          : outcome == CUDA_ERROR_ALREADY_MAPPED                 ? CU_FILE_HANDLE_ALREADY_REGISTERED
          : outcome == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED ? CU_FILE_MEMORY_ALREADY_REGISTERED
                                                                 : CU_FILE_INVALID_VALUE,
          outcome};
}

template <class Move>
ssize_t move_bytes(std::string_view function, Move move, CUfileHandle_t handle, address base,
                   std::size_t size, off_t file_offset, off_t offset) {
  ssize_t moved = 0;
  int number = 0;
  const auto outcome = file_call(function, [&] {
    const auto file = files.at(handle);
    require(inode_of(file->descriptor) == file->inode, CUDA_ERROR_INVALID_VALUE,
            "the descriptor was closed while it was registered");
    // A registration is found only by its first address.
    if (const auto found = buffers.find(base); found != buffers.end())
      require(offset + size <= found->second, CUDA_ERROR_INVALID_VALUE,
              "the range overruns its registered buffer");
    else if (function == "cuFileRead")
      count("bounced cuFile read");
    const auto start = base + offset;
    auto* bytes = is_gpu_address(start)
                      ? memory_view{current_context(), newest_region()}.reach(start, size)
                      : gpu::pointer_to(start);
    moved = move(file->buffered.get(), bytes, size, file_offset);
    number = errno;
  });
  errno = number;
  return outcome.err == CU_FILE_SUCCESS ? moved : -outcome.err;
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* file) {
  return file_call(__func__, [&] {
    const int descriptor = file->handle.fd;
    require(file->type == CU_FILE_HANDLE_TYPE_OPAQUE_FD && inode_of(descriptor) != 0,
            CUDA_ERROR_INVALID_VALUE, "this is not the descriptor of a regular file");
    for (const auto& [other, each] : files.entries())
      require(each->descriptor != descriptor, CUDA_ERROR_ALREADY_MAPPED,
              "the descriptor is registered already");
    unique_fd buffered{::open(fmt::format("/proc/self/fd/{}", descriptor).c_str(),
                              (::fcntl(descriptor, F_GETFL) & O_ACCMODE) | O_CLOEXEC)};
    decline_if(!buffered, CUDA_ERROR_OPERATING_SYSTEM);
    *handle = files.add({descriptor, inode_of(descriptor), std::move(buffered)});
  });
}

void cuFileHandleDeregister(CUfileHandle_t handle) {
  call(__func__, needs::driver, [&] { files.remove(handle); });
}

CUfileError_t cuFileBufRegister(const void* buffer, std::size_t size, int flags) {
  return file_call(__func__, [&] {
    const auto start = gpu::address_of(buffer);
    require(size != 0 && flags == 0, CUDA_ERROR_INVALID_VALUE, "the size or the flags are wrong");
    if (is_gpu_address(start))
      memory_view{current_context(), newest_region()}.reach(start, size);
    require(buffers.emplace(start, size).second, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
            "the buffer is registered already");
  });
}

CUfileError_t cuFileBufDeregister(const void* buffer) {
  return file_call(__func__, [&] {
    const auto start = gpu::address_of(buffer);
    require(buffers.erase(start) != 0, CUDA_ERROR_INVALID_VALUE, "the buffer is not registered");
    require(!is_gpu_address(start) || region_at(start) != nullptr, CUDA_ERROR_INVALID_VALUE,
            "the buffer was freed while it was registered");
  });
}

ssize_t cuFileRead(CUfileHandle_t handle, void* base, std::size_t size, off_t file_offset,
                   off_t offset) {
  return move_bytes(__func__, ::pread, handle, gpu::address_of(base), size, file_offset, offset);
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, std::size_t size, off_t file_offset,
                    off_t offset) {
  return move_bytes(__func__, ::pwrite, handle, gpu::address_of(base), size, file_offset, offset);
}
