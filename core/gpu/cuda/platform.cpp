#include <towpath/core/gpu/cuda/libraries.hpp>
#include <towpath/core/gpu/cuda/stream.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <sys/mman.h>

namespace towpath::gpu::cuda {
namespace {

/// While the driver pins, the engine's calls into it wait. So the page faults are taken beforehand,
/// in steps, since the process can map no memory during one.
void map_pages(std::span<std::byte> pages) {
  // Linux 5.14's MADV_POPULATE_WRITE, which the headers of glibc 2.28 do not name.
  constexpr int populate_write = 23;
  constexpr std::size_t step = 16 * mib;
  for (std::size_t at = 0; at < pages.size(); at += step)
    if (::madvise(&pages[at], std::min(step, pages.size() - at), populate_write) != 0)
      return;
}

class cuda_device final : public device {
public:
  cuda_device(const context& gpu, CUdevice number, const kernel_table& kernels)
      : gpu_(gpu), number_(number), kernels_(kernels) {}

  int compute_capability() const override {
    return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  }

  std::string bus_id() const override {
    std::array<char, 32> name{};
    gpu_.api->cuDeviceGetPCIBusId(name.data(), static_cast<int>(name.size()), number_);
    return lower_case(name.data());
  }

  result<std::unique_ptr<stream>> make_stream(priority rank) override {
    return cuda::make_stream(*this, gpu_, kernels_, rank);
  }

  result<std::shared_ptr<event>> record_on(std::uintptr_t caller_stream) override {
    const context::entered cuda{gpu_};
    auto capture = CU_STREAM_CAPTURE_STATUS_NONE;
    const auto outcome = cuda->cuStreamIsCapturing(stream_of(caller_stream), &capture);
    if (outcome == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
      return fail(errc::invalid_argument,
                  "the tensor is on the default stream, and a stream that takes turns with that "
                  "one is capturing a CUDA graph");
    TOWPATH_CHECK(cuda->check(outcome, "use the tensor's stream"));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
      return fail(errc::invalid_argument, "the tensor's stream is capturing a CUDA graph");
    return record_event(gpu_, stream_of(caller_stream));
  }

  result<memory> allocate(std::size_t size) override {
    const context::entered cuda{gpu_};
    CUdeviceptr start = 0;
    TOWPATH_CHECK(cuda->check(cuda->cuMemAlloc(&start, size), "allocate GPU memory"));
    return owned(start, size, [start](const auto& api) { api->cuMemFree(start); });
  }

  result<memory> allocate_pinned(std::size_t size) override {
    const context::entered cuda{gpu_};
    void* start = nullptr;
    TOWPATH_CHECK(cuda->check(
        cuda->cuMemHostAlloc(&start, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
        "allocate pinned memory"));
    return owned(address_of(start), size, [start](const auto& api) { api->cuMemFreeHost(start); });
  }

  result<memory> pin(std::span<std::byte> pages) override {
    if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0)
      return fail(errc::not_implemented, "this GPU reaches pinned memory at other addresses");
    map_pages(pages);
    const context::entered cuda{gpu_};
    auto* start = pages.data();
    TOWPATH_CHECK(cuda->check(
        cuda->cuMemHostRegister(start, pages.size(),
                                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        "pin memory"));
    return owned(address_of(start), pages.size(),
                 [start](const auto& api) { api->cuMemHostUnregister(start); });
  }

  result<allocation> allocation_of(address inside) override {
    const context::entered cuda{gpu_};
    unsigned type = 0;
    unsigned managed = 0;
    allocation found;
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, asked.size()> answers{&type, &managed, &found.id, &found.start, &found.size};
    TOWPATH_CHECK(cuda->check(
        cuda->cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), inside),
        "look up an address"));
    if (type == 0 || managed != 0)
      return fail(errc::not_found, "the memory is neither a GPU's own nor pinned");
    found.on_host = type == CU_MEMORYTYPE_HOST;
    if (found.on_host)
      return found;
    // The range above is the whole reservation, of which only parts may be mapped.
    CUdeviceptr start = 0;
    TOWPATH_CHECK(cuda->check(cuda->cuMemGetAddressRange(&start, &found.size, inside),
                              "find the tensor's allocation"));
    found.start = start;
    return found;
  }

  result<shared_allocation> share(address inside) override {
    const context::entered cuda{gpu_};
    CUdeviceptr start = 0;
    std::size_t size = 0;
    TOWPATH_CHECK(cuda->check(cuda->cuMemGetAddressRange(&start, &size, inside),
                              "find the tensor's allocation"));
    CUipcMemHandle key{};
    TOWPATH_CHECK(cuda->check(cuda->cuIpcGetMemHandle(&key, start), "share the tensor's memory"));
    const auto bytes = std::as_bytes(std::span{&key, 1});
    return shared_allocation{start, size, {bytes.begin(), bytes.end()}};
  }

  result<memory> open_shared(std::span<const std::byte> bytes) override {
    CUipcMemHandle key{};
    if (bytes.size() != sizeof key)
      return fail(errc::protocol, "the peer's CUDA IPC handle is malformed");
    std::memcpy(&key, bytes.data(), sizeof key);
    const context::entered cuda{gpu_};
    CUdeviceptr start = 0;
    const auto outcome = cuda->cuIpcOpenMemHandle(&start, key, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (const auto said = cuda->check(outcome, "open the sender's memory"); !said) {
      const bool lasts =
          outcome == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED || outcome == CUDA_ERROR_NOT_SUPPORTED ||
          outcome == CUDA_ERROR_INVALID_CONTEXT || outcome == CUDA_ERROR_INVALID_DEVICE;
      return error{lasts ? errc::not_implemented : said.error().code, said.error().message};
    }
    auto opened = owned(start, 0, [start](const auto& api) { api->cuIpcCloseMemHandle(start); });
    CUdeviceptr base = 0;
    TOWPATH_CHECK(cuda->check(cuda->cuMemGetAddressRange(&base, &opened.size, start),
                              "measure the sender's memory"));
    opened.size -= start - base;
    return opened;
  }

  result<dma_buffer> export_dma_buffer(address start, std::size_t size) override {
    if (attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0)
      return fail(errc::not_implemented, "this GPU's driver exports no dma-buf");
    const auto host_page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
    const auto offset = start % host_page;
    const context::entered cuda{gpu_};
    int descriptor = -1;
    TOWPATH_CHECK(cuda->check(cuda->cuMemGetHandleForAddressRange(
                                  &descriptor, start - offset, round_up(offset + size, host_page),
                                  CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                              "export a dma-buf"));
    return dma_buffer{unique_fd{descriptor}, offset};
  }

  result<std::vector<std::byte>> new_communicator_id() override {
    const context::entered cuda{gpu_};
    return new_nccl_id();
  }

  result<std::unique_ptr<communicator>> connect(std::span<const std::byte> id, int rank) override {
    return connect_nccl(gpu_, id, rank);
  }

  result<std::unique_ptr<direct_file>> open_file(int descriptor) override {
    return open_cufile(gpu_, descriptor);
  }

  result<memory> register_for_files(const memory& buffer) override {
    return register_with_cufile(gpu_, buffer);
  }

private:
  int attribute(CUdevice_attribute which) const {
    int value = 0;
    gpu_.api->cuDeviceGetAttribute(&value, which, number_);
    return value;
  }

  template <class Release>
  memory owned(address start, std::size_t size, Release release) const {
    return {
        start, size, {nullptr, [gpu = gpu_, release](void*) { release(context::entered{gpu}); }}};
  }

  context gpu_;
  CUdevice number_;
  kernel_table kernels_;
};

result<const driver*> start_driver() {
  const auto api = load_table<driver>();
  if (!api)
    return about("no usable NVIDIA driver", api.error());
  const auto& cuda = **api;
  if (const auto started = cuda.check(cuda.cuInit(0), "start"); !started)
    return error{errc::no_capable_backend, started.error().message};
  // Kernels run on any driver of their toolkit's major version.
  if (int version = 0;
      cuda.cuDriverGetVersion(&version) != CUDA_SUCCESS || version / 1000 < CUDA_VERSION / 1000)
    return fail(errc::no_capable_backend,
                "the NVIDIA driver is for CUDA {}, and this build needs CUDA {}", version / 1000,
                CUDA_VERSION / 1000);
  return *api;
}

class cuda_platform final : public platform {
public:
  status check(library needed) override {
    if (needed != library::driver)
      return needed == library::nccl     ? check_nccl()
             : needed == library::cublas ? check_cublas()
                                         : check_cufile();
    TOWPATH_CHECK(started());
    return {};
  }

  result<std::shared_ptr<device>> open(int index) override {
    TOWPATH_TRY(api, started());
    int count = 0;
    TOWPATH_CHECK(api->check(api->cuDeviceGetCount(&count), "count the GPUs"));
    if (index < 0 || index >= count)
      return fail(errc::invalid_argument, "there is no GPU {}; this process sees {}", index, count);
    CUdevice number = 0;
    context gpu{api};
    TOWPATH_CHECK(api->check(api->cuDeviceGet(&number, index), "find the GPU"));
    TOWPATH_CHECK(api->check(api->cuDevicePrimaryCtxRetain(&gpu.handle, number), "open the GPU"));
    TOWPATH_TRY(kernels, load_kernels(gpu));
    return std::shared_ptr<device>{std::make_shared<cuda_device>(gpu, number, kernels)};
  }

private:
  static result<const driver*> started() {
    static const auto api = start_driver();
    static const auto starter = ::getpid();
    if (api && starter != ::getpid())
      TOWPATH_CHECK((*api)->check(CUDA_ERROR_NOT_INITIALIZED, "start"));
    return api;
  }
};

} // namespace
} // namespace towpath::gpu::cuda

std::shared_ptr<towpath::gpu::platform> towpath::gpu::make_cuda_platform() {
  return std::make_shared<cuda::cuda_platform>();
}
