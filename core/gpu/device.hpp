#pragma once

#include <towpath/core/gpu/expert_jobs.hpp>
#include <towpath/core/gpu/strided_job.hpp>
#include <towpath/core/gpu/tile_job.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/result.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <variant>
#include <vector>

// All that Towpath asks of a GPU, with no logic of its own. `cuda/` has the real one, and the
// simulator a double. Nothing here waits for the whole device.
namespace towpath::gpu {

using job =
    std::variant<strided_job, tile_job, streaming_job, activation_job, rounding_job, combining_job>;

struct launch_shape {
  std::uint32_t blocks;
  std::uint32_t warps_per_block;
};

inline launch_shape shape_of(const job& work) {
  return std::visit(
      []<class Job>(const Job& each) {
        constexpr auto warps = warps_per_block<Job>;
        const auto busy = std::min<std::uint64_t>(each.items(), Job::max_warps);
        return launch_shape{static_cast<std::uint32_t>((busy + warps - 1) / warps), warps};
      },
      work);
}

inline address address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::byte* pointer_to(address where) {
  return reinterpret_cast<std::byte*>(where); // NOLINT(performance-no-int-to-ptr)
}

/// float out[rows][outputs] = bfloat16 in[rows][inputs] times bfloat16 weights[outputs][inputs].
/// Addresses are multiples of 16, and `inputs` and `outputs` of 8.
struct matrix_product {
  address weights;
  address in;
  address out;
  std::uint32_t rows;
  std::uint32_t inputs;
  std::uint32_t outputs;
};

/// Evenly spaced rows, which the copy engine moves between the GPU and pinned memory as one copy.
/// All the rows of a side lie in one allocation, and its pitch is at least `width`.
struct row_copy {
  static constexpr std::uint64_t max_pitch = std::uint64_t{1} << 30U;

  address to;
  address from;
  std::uint64_t width;
  std::uint64_t rows;
  std::uint64_t to_pitch;
  std::uint64_t from_pitch;
};

/// Whose blocks a GPU starts first. An engine's streams have the low priority unless it asks.
enum class priority { low, high };

/// A point in a stream. Each call fails if the work before it has. A long wait sleeps.
class event {
public:
  virtual ~event() = default;
  virtual result<bool> reached() = 0;
  virtual status wait() = 0;
};

/// Work that runs later, in order. It touches only the GPU's memory and pinned memory.
class stream {
public:
  virtual ~stream() = default;

  /// As a `tensor_view` has it.
  virtual std::uintptr_t handle() const = 0;

  virtual status copy(address to, address from, std::size_t size) = 0;
  virtual status copy_rows(const row_copy& rows) = 0;
  virtual status launch(const job& work) = 0;
  virtual status multiply(const matrix_product& product) = 0;
  virtual result<std::shared_ptr<event>> record() = 0;

  /// Holds up later work, but not the caller, until `point` is reached.
  virtual status wait_for(event& point) = 0;

  /// Returns once nothing runs any more, even if it fails.
  virtual status drain() = 0;
};

/// One end of a pair of GPUs. No call blocks. Destroying it aborts what it has queued.
class communicator {
public:
  virtual ~communicator() = default;

  /// Whether it has connected, and the last call has been queued. Fails once it is broken.
  virtual result<bool> ready() = 0;

  /// Sends and receives pair up in order, and hold up their streams until they have.
  virtual status send(stream& queue, address from, std::size_t size) = 0;
  virtual status receive(stream& queue, address to, std::size_t size) = 0;
};

/// A file that moves bytes to and from memory of either kind. Thread-safe, and each call blocks.
class direct_file {
public:
  virtual ~direct_file() = default;

  /// Each returns how many bytes it moved, or minus an `errno`.
  virtual std::int64_t read(std::span<std::byte> into, std::uint64_t offset) = 0;
  virtual std::int64_t write(std::span<const std::byte> from, std::uint64_t offset) = 0;
};

/// Freed or unmapped when the last owner lets go, which may wait for the whole device.
struct memory {
  address start = 0;
  std::uint64_t size = 0;
  std::shared_ptr<void> owner;
};

/// The allocation that an address lies in, as another process can open it.
struct shared_allocation {
  address start = 0;
  std::uint64_t size = 0;
  std::vector<std::byte> key;
};

/// What one call of the driver allocated, mapped or pinned.
struct allocation {
  address start = 0;
  std::uint64_t size = 0;
  /// No other allocation of this process has had it, or will, even at the same address.
  std::uint64_t id = 0;
  /// Whether it is pinned host memory.
  bool on_host = false;

  bool covers(address begin, std::uint64_t bytes) const {
    return begin >= start && begin + bytes <= start + size;
  }
};

struct dma_buffer {
  unique_fd file;
  /// Of the first byte that was asked for.
  std::uint64_t offset = 0;
};

/// Thread-safe.
class device {
public:
  virtual ~device() = default;

  /// As major * 10 + minor.
  virtual int compute_capability() const = 0;

  /// Its name under /sys/bus/pci/devices, like 0000:3b:00.0. Empty if unknown.
  virtual std::string bus_id() const = 0;

  virtual result<std::unique_ptr<stream>> make_stream(priority rank = priority::high) = 0;

  /// The end of what a caller has queued so far.
  virtual result<std::shared_ptr<event>> record_on(std::uintptr_t caller_stream) = 0;

  virtual result<memory> allocate(std::size_t size) = 0;

  /// Host memory that every GPU reaches at the CPU's own addresses.
  virtual result<memory> allocate_pinned(std::size_t size) = 0;
  virtual result<memory> pin(std::span<std::byte> pages) = 0;

  /// Fails with `not_found` for ordinary host memory, managed memory, and what has been freed.
  virtual result<allocation> allocation_of(address inside) = 0;

  virtual result<shared_allocation> share(address inside) = 0;

  /// Fails unless this GPU can reach the one that has the memory, and with `not_implemented` if
  /// it never will.
  virtual result<memory> open_shared(std::span<const std::byte> key) = 0;

  virtual result<dma_buffer> export_dma_buffer(address start, std::size_t size) = 0;

  /// One end makes the id, and both connect with it, as rank 0 and rank 1.
  virtual result<std::vector<std::byte>> new_communicator_id() = 0;
  virtual result<std::unique_ptr<communicator>> connect(std::span<const std::byte> id,
                                                        int rank) = 0;

  /// The descriptor must stay open.
  virtual result<std::unique_ptr<direct_file>> open_file(int descriptor) = 0;

  /// Lets files move bytes straight to and from `buffer`, and not through buffers of their own, for
  /// as long as the result lives.
  virtual result<memory> register_for_files(const memory& buffer) = 0;
};

enum class library { driver, nccl, cublas, cufile };

/// A machine's GPUs.
class platform {
public:
  virtual ~platform() = default;

  /// Why it cannot be used here, if so. It is loaded by the first call.
  virtual status check(library needed) = 0;

  virtual result<std::shared_ptr<device>> open(int index) = 0;
};

/// CUDA, or only the reason against it in a build that has none.
std::shared_ptr<platform> make_cuda_platform();

} // namespace towpath::gpu
