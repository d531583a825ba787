#pragma once

#include <stand_ins/cuda/controls.hpp>
#include <support/checks.hpp>

#include <towpath/core/gpu/device.hpp>

#include <boost/test/results_collector.hpp>
#include <cuda.h>

#include <atomic>
#include <csignal>
#include <iostream>

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

// From core/gpu/cuda/kernel_image.s.
extern "C" const char towpath_gpu_kernels[];

namespace towpath::test {

inline constexpr std::size_t page = 4096;
inline constexpr std::size_t granule = std::size_t{2} << 20U;

/// Runs `body` in a child, whose status is 0 if all of its checks pass.
template <class Body>
pid_t start_child(Body body) {
  std::cout.flush();
  if (const auto child = ::fork(); child != 0)
    return child;
  for (const int each : {SIGSEGV, SIGBUS, SIGABRT})
    std::signal(each, SIG_DFL);
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  try {
    body();
  } catch (const std::exception& failure) {
    BOOST_ERROR(failure.what());
  } catch (...) {
    BOOST_ERROR("the case was abandoned");
  }
  std::cout.flush();
  using namespace boost::unit_test;
  ::_exit(results_collector.results(framework::current_test_case_id()).p_assertions_failed ? 1 : 0);
}

inline int status_of(pid_t child) {
  int status = -1;
  ::waitpid(child, &status, 0);
  return status;
}

// A process can neither stop the driver nor recover from an illegal address, so each case has a
// process of its own.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWPATH_PROCESS_CASE(name, fixture)                                                        \
  struct name##_body : fixture {                                                                   \
    void run();                                                                                    \
  };                                                                                               \
  BOOST_AUTO_TEST_CASE(name) {                                                                     \
    BOOST_TEST(status_of(start_child([] { name##_body().run(); })) == 0);                          \
  }                                                                                                \
  void name##_body::run()
// NOLINTEND(bugprone-macro-parentheses)

#define TOWPATH_SUCCEEDS(...) BOOST_REQUIRE_EQUAL((__VA_ARGS__), CUDA_SUCCESS)

/// The call fails with this code, and the stand-in reports as many misuses as are given.
#define TOWPATH_FAILS(code, misuses, ...)                                                          \
  do {                                                                                             \
    const auto before = cuStandInCount("misuse");                                                  \
    BOOST_CHECK_EQUAL((__VA_ARGS__), CUDA_ERROR_##code);                                           \
    BOOST_CHECK_EQUAL(cuStandInCount("misuse") - before, misuses##U);                              \
  } while (false)
#define TOWPATH_MISUSE(code, ...) TOWPATH_FAILS(code, 1, __VA_ARGS__)
#define TOWPATH_DECLINED(code, ...) TOWPATH_FAILS(code, 0, __VA_ARGS__)

template <class Ask>
bool never_succeeds(Ask ask) {
  for (int round = 0; round < 100; ++round)
    if (ask() != CUDA_ERROR_NOT_READY)
      return false;
  return true;
}

struct not_started {};

/// The calls of an engine, on whichever context is current.
struct engine_calls {
  static CUcontext enter(CUdevice gpu) {
    CUcontext context = nullptr;
    TOWPATH_SUCCEEDS(cuInit(0));
    TOWPATH_SUCCEEDS(cuDevicePrimaryCtxRetain(&context, gpu));
    TOWPATH_SUCCEEDS(cuCtxPushCurrent(context));
    return context;
  }

  static CUstream make_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream made = nullptr;
    TOWPATH_SUCCEEDS(cuStreamCreate(&made, flags));
    return made;
  }

  static CUevent record(CUstream on) {
    CUevent made = nullptr;
    TOWPATH_SUCCEEDS(cuEventCreate(&made, 0));
    TOWPATH_SUCCEEDS(cuEventRecord(made, on));
    return made;
  }

  static CUdeviceptr allocate(std::size_t size = page) {
    CUdeviceptr start = 0;
    TOWPATH_SUCCEEDS(cuMemAlloc(&start, size));
    return start;
  }

  /// Two mappings in one reservation, as in an expandable segment.
  static CUdeviceptr map_segment(bool with_access = true) {
    const CUmemLocation first_gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = first_gpu};
    CUdeviceptr start = 0;
    TOWPATH_SUCCEEDS(cuMemAddressReserve(&start, 4 * granule, 0, 0, 0));
    for (const auto at : {start, start + granule}) {
      CUmemGenericAllocationHandle piece = 0;
      TOWPATH_SUCCEEDS(cuMemCreate(&piece, granule, &properties, 0));
      TOWPATH_SUCCEEDS(cuMemMap(at, granule, 0, piece, 0));
      TOWPATH_SUCCEEDS(cuMemRelease(piece));
    }
    const CUmemAccessDesc access{first_gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (with_access)
      TOWPATH_SUCCEEDS(cuMemSetAccess(start, 2 * granule, &access, 1));
    return start;
  }

  static std::byte* map_pages(std::size_t count, int sharing = MAP_PRIVATE) {
    return static_cast<std::byte*>(
        ::mmap(nullptr, count * page, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0));
  }

  /// Holds up a stream until the word that it returns is set to 1.
  static std::uint32_t& hold(CUstream stream) {
    void* word = nullptr;
    TOWPATH_SUCCEEDS(cuMemHostAlloc(&word, 4, 0));
    TOWPATH_SUCCEEDS(cuStreamWaitValue32(stream, gpu::address_of(word), 1, 0));
    return *static_cast<std::uint32_t*>(word) = 0;
  }

  /// A job that copies four bytes.
  static gpu::strided_job word_copy(gpu::address to, gpu::address from) {
    return {{to, 1, {1}, {4}}, {from, 1, {1}, {4}}, 0, 1, 4};
  }
};

struct on_first_gpu : engine_calls {
  static CUfunction load_kernel(const char* name = gpu::strided_job::kernel) {
    CUmodule module = nullptr;
    CUfunction found = nullptr;
    TOWPATH_SUCCEEDS(cuModuleLoadData(&module, towpath_gpu_kernels));
    TOWPATH_SUCCEEDS(cuModuleGetFunction(&found, module, name));
    return found;
  }

  CUresult launch(gpu::address to, gpu::address from, unsigned blocks = 1,
                  unsigned threads = 32) const {
    auto job = word_copy(to, from);
    auto items = job.items();
    std::array<void*, 2> arguments{&job, &items};
    return cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.data(),
                          nullptr);
  }

  /// Has a kernel read a word, and returns what waiting for that says.
  CUresult touch(gpu::address where) const {
    TOWPATH_SUCCEEDS(launch(scratch, where));
    return cuStreamSynchronize(stream);
  }

  void write(CUdeviceptr where, std::uint32_t word) const {
    TOWPATH_SUCCEEDS(cuMemcpyAsync(where, gpu::address_of(&word), sizeof word, stream));
  }

  std::uint32_t read(CUdeviceptr where) const {
    std::uint32_t word = 0;
    TOWPATH_SUCCEEDS(cuMemcpyAsync(gpu::address_of(&word), where, sizeof word, stream));
    return word;
  }

  CUcontext context = enter(0);
  CUstream stream = make_stream();
  CUfunction kernel = load_kernel();
  CUdeviceptr scratch = allocate();
};

/// Another process, which has shared a page that starts with the word 7. It starts before this
/// process's driver does.
class exporter {
public:
  enum class step { starting, shared, freeing, freed };

  explicit exporter(CUdevice gpu = 0) {
    child_ = start_child([&] {
      const on_first_gpu own;
      engine_calls::enter(gpu);
      const auto start = engine_calls::allocate();
      own.write(start, 7);
      TOWPATH_SUCCEEDS(cuStreamSynchronize(own.stream));
      TOWPATH_SUCCEEDS(cuIpcGetMemHandle(&board_->handle, start));
      board_->now = step::shared;
      BOOST_REQUIRE(eventually([&] { return board_->now == step::freeing; }));
      TOWPATH_SUCCEEDS(cuMemFree(start));
      board_->misuses = cuStandInCount("misuse");
      board_->now = step::freed;
      std::this_thread::sleep_for(20s);
    });
    BOOST_REQUIRE(eventually([&] { return board_->now == step::shared; }));
  }

  exporter(const exporter&) = delete;
  exporter& operator=(const exporter&) = delete;
  ~exporter() { kill(); }

  const CUipcMemHandle& handle() const { return board_->handle; }

  /// Returns how many misuses that was.
  std::uint64_t free() const {
    board_->now = step::freeing;
    BOOST_REQUIRE(eventually([&] { return board_->now == step::freed; }));
    return board_->misuses;
  }

  void kill() {
    if (child_ != 0 && ::kill(child_, SIGKILL) == 0)
      status_of(std::exchange(child_, 0));
  }

private:
  struct board {
    std::atomic<step> now;
    CUipcMemHandle handle;
    std::uint64_t misuses;
  };

  board* board_ = new (engine_calls::map_pages(1, MAP_SHARED)) board{};
  pid_t child_ = 0;
};

} // namespace towpath::test
