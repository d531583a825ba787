// Starting the driver, its devices and contexts, and what every call checks.

#include "call.hpp"
#include "controls.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <sstream>
#include <thread>
#include <vector>

#include <unistd.h>

namespace towpath::stand_in {
namespace {

using namespace std::chrono_literals;

constexpr int gpus_in_machine = 2;

struct planned_failure {
  CUresult code;
  unsigned times;
};

struct driver_state {
  std::mutex mutex;
  /// The process that has called `cuInit`.
  std::atomic<pid_t> process = 0;
  std::vector<CUctx_st> contexts;
  CUresult fault = CUDA_SUCCESS;
  std::map<std::string, std::uint64_t, std::less<>> counts;
  std::map<std::string, planned_failure, std::less<>> failures;
};

driver_state& state = *new driver_state;

/// It has no destructor, since the destructors of other thread-local objects may call the driver.
struct context_stack {
  std::array<CUcontext, 64> entries;
  std::size_t size;
};

thread_local context_stack stack{};

void check_needs(needs wanted) {
  if (wanted == needs::nothing)
    return;
  require(state.process != 0, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
  if (wanted == needs::driver)
    return;
  current_context();
  decline_if(is_broken(), state.fault);
}

/// As with the real driver, the list ends before the first entry that names no GPU.
std::vector<CUctx_st> visible_gpus() {
  const auto* listed = std::getenv("CUDA_VISIBLE_DEVICES"); // NOLINT(concurrency-mt-unsafe)
  std::istringstream words{listed != nullptr ? listed : "0,1"};
  std::vector<CUctx_st> found;
  for (int gpu = 0; words >> gpu && gpu >= 0 && gpu < gpus_in_machine; words.ignore())
    found.push_back({gpu, static_cast<CUdevice>(found.size())});
  return found;
}

int value_of(CUdevice_attribute attribute) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
    return compute_capability / 10;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    return compute_capability % 10;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
    return 132;
  case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    return 3;
  case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
  case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
  case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    return 1;
  case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
    return CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  default:
    throw refusal{CUDA_ERROR_INVALID_VALUE, "the stand-in does not know this attribute"};
  }
}

} // namespace

void report_misuse(std::string_view where, std::string_view what) {
  count("misuse");
  std::fprintf(stderr, "CUDA misuse: %s: %s\n", std::string{where}.c_str(),
               std::string{what}.c_str());
}

CUresult call(std::string_view function, needs wanted, const std::function<void()>& body) {
  // This comes before the lock, which a thread of the parent may have held at the fork.
  if (const pid_t started = state.process; started != 0 && started != ::getpid())
    return CUDA_ERROR_NOT_INITIALIZED;
  function = function.substr(0, function.find("_v"));
  const std::lock_guard lock{state.mutex};
  try {
    check_needs(wanted);
    if (const auto planned = state.failures.find(function);
        planned != state.failures.end() && planned->second.times != 0) {
      --planned->second.times;
      return planned->second.code;
    }
    body();
  } catch (const refusal& refused) {
    if (refused.misuse != nullptr)
      report_misuse(function, refused.misuse);
    return refused.code;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  count(function);
  return CUDA_SUCCESS;
}

void wait_until(const std::function<bool()>& done) {
  for (int tries = 0; !done(); ++tries) {
    state.mutex.unlock();
    if (tries >= 100)
      std::this_thread::sleep_for(20us);
    state.mutex.lock();
  }
  decline_if(is_broken(), state.fault);
}

void count(std::string_view name) {
  ++state.counts[std::string{name}];
}

void break_process(const refusal& fault) {
  state.fault = fault.code;
  report_misuse("queued work", fault.misuse);
}

bool is_broken() {
  return state.fault != CUDA_SUCCESS;
}

CUcontext current_context() {
  require(stack.size != 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
  return stack.entries.at(stack.size - 1);
}

CUcontext context_of(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(state.contexts), CUDA_ERROR_INVALID_DEVICE,
          "there is no such GPU");
  return &state.contexts[ordinal];
}

bool is_visible(int gpu) {
  return std::ranges::count(state.contexts, gpu, &CUctx_st::gpu) != 0;
}

} // namespace towpath::stand_in

using namespace towpath::stand_in;

std::uint64_t cuStandInCount(const char* name) {
  const std::lock_guard lock{state.mutex};
  return state.counts[name];
}

void cuStandInFail(const char* function, int code, unsigned times) {
  const std::lock_guard lock{state.mutex};
  state.failures[function] = {static_cast<CUresult>(code), times};
}

CUresult cuInit(unsigned flags) {
  return call(__func__, needs::nothing, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    if (state.process != 0)
      return;
    state.contexts = visible_gpus();
    decline_if(state.contexts.empty(), CUDA_ERROR_NO_DEVICE);
    state.process = ::getpid();
  });
}

CUresult cuGetErrorString(CUresult error, const char** words) {
  static constexpr std::pair<CUresult, const char*> known[] = {
      {CUDA_SUCCESS, "no error"},
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_NOT_INITIALIZED, "initialization error"},
      {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
      {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
      {CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"},
      {CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported"},
      {CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"}};
  const auto* found = std::ranges::find(known, error, [](const auto& each) { return each.first; });
  *words = found != std::end(known) ? found->second : nullptr;
  return *words != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
  return call(__func__, needs::nothing, [&] {
    const auto* other = std::getenv("TOWPATH_TEST_CUDA_VERSION"); // NOLINT(concurrency-mt-unsafe)
    *version = other != nullptr ? std::stoi(other) : CUDA_VERSION;
  });
}

CUresult cuDeviceGetCount(int* number) {
  return call(__func__, needs::driver, [&] { *number = static_cast<int>(state.contexts.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, needs::driver, [&] { *device = context_of(ordinal)->ordinal; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, needs::driver, [&] {
    context_of(device);
    *value = value_of(attribute);
  });
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  return call(__func__, needs::driver, [&] {
    require(size >= 13, CUDA_ERROR_INVALID_VALUE, "a bus id takes 13 characters");
    // The driver writes capitals, and sysfs does not.
    std::snprintf(id, size, "0000:%02X:00.0", context_of(device)->gpu == 0 ? 0x1a : 0x9b);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(__func__, needs::driver, [&] {
    *context = context_of(device);
    (*context)->retained = true;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call(__func__, needs::driver, [&] {
    require(
        std::ranges::any_of(state.contexts,
                            [&](const auto& each) { return &each == context && each.retained; }),
        CUDA_ERROR_INVALID_CONTEXT, "this is not a context that has been retained");
    require(stack.size < stack.entries.size(), CUDA_ERROR_INVALID_VALUE,
            "contexts are pushed and never popped");
    stack.entries.at(stack.size++) = context;
  });
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  return call(__func__, needs::driver, [&] {
    auto* context = current_context();
    --stack.size;
    if (popped != nullptr)
      *popped = context;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call(__func__, needs::driver,
              [&] { *context = stack.size != 0 ? current_context() : nullptr; });
}
