#pragma once

#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/gpu/access.hpp>

#include <array>
#include <deque>

// `byte_stream.hpp` for tensors on a GPU. Each call returns only once the GPU has let go, and none
// waits for the caller's stream.
namespace towpath::gpu {

/// What is staged at a time, while the piece before it crosses the bus.
inline constexpr std::uint64_t staged_piece_bytes = std::uint64_t{4} << 20U;

/// Fills or reads one piece of `staged`, a flat tensor on the CPU of which only that piece exists.
using piece_handler = std::function<status(const tensor_view& staged, byte_range piece)>;

/// A flat tensor as large as `like`, whose bytes from `begin` on are at `start`.
tensor_view window_on(const tensor_view& like, std::uint64_t begin, std::uint64_t start);

/// The same in the memory of `way`'s GPU.
tensor_view window_on(const port& way, const tensor_view& like, std::uint64_t begin,
                      std::uint64_t start);

struct lane;

/// Two pinned buffers that the CPU and the GPU take in turns, a piece at a time. `tensor` must
/// outlive it.
class staging_pipeline {
public:
  static result<staging_pipeline> open(port& way, const tensor_view& tensor, byte_range range);

  std::size_t size() const { return range_.pieces(staged_piece_bytes); }
  byte_range piece(std::size_t index) const { return range_.piece(index, staged_piece_bytes); }

  /// The staged tensor for a piece, once the GPU is done with its buffer.
  result<tensor_view> await_buffer(std::size_t index) const;

  /// Has the GPU copy a piece from or to its buffer.
  status queue(std::size_t index, bool to_gpu);

  /// Must come last, whatever has failed. Waits for the GPU, and returns the first failure.
  status finish(const status& so_far) const;

private:
  tensor_view window(std::size_t index) const;

  const port* way_ = nullptr;
  std::shared_ptr<lane> lane_;
  const tensor_view* tensor_ = nullptr;
  byte_range range_;
  std::uint64_t buffers_ = 0;
  std::array<std::shared_ptr<event>, 2> copied_;
};

status upload(port& way, const tensor_view& destination, byte_range range,
              const piece_handler& fill, const stop_check& stopped);
status download(port& way, const tensor_view& source, byte_range range, const piece_handler& take,
                const stop_check& stopped);

/// Copies between a GPU and the CPU's memory, with the next pieces queued while one crosses the
/// bus. Pinned memory is the copy engine's own end, and only other memory goes through buffers.
class bus_copier {
public:
  /// Hears of a position up to which all that was added has arrived.
  using progress_handler = std::function<void(std::uint64_t position)>;

  bus_copier(port& way, const copy_kernels& kernels, stop_check stopped,
             progress_handler on_progress = {})
      : way_(way), kernels_(kernels), stopped_(std::move(stopped)),
        on_progress_(std::move(on_progress)) {}

  /// One of the two is on the GPU. The tensors' first byte counts as the position `start`. The GPU
  /// may go on using their memory until `finish`.
  status add(const tensor_view& destination, const tensor_view& source, byte_range range,
             std::uint64_t start = 0);

  /// Must come last, whatever has failed. Waits for the GPU, and returns the first failure.
  status finish(const status& so_far);

private:
  struct mark {
    std::shared_ptr<event> reached;
    std::uint64_t position;
  };

  status add_pinned(const tensor_view& destination, const tensor_view& source, byte_range range,
                    std::uint64_t start);
  status add_unpinned(const tensor_view& destination, const tensor_view& source, byte_range range,
                      std::uint64_t start);
  status await_oldest_mark();

  port& way_;
  copy_kernels kernels_;
  stop_check stopped_;
  progress_handler on_progress_;
  std::shared_ptr<lane> lane_;
  std::deque<mark> marks_;
  std::uint64_t unmarked_bytes_ = 0;
};

/// For tensors in this GPU's memory, or in a peer's that is mapped.
status copy_directly(port& way, const tensor_view& destination, const tensor_view& source,
                     byte_range range, const stop_check& stopped = {});

/// For a tensor on this GPU, and another there or anywhere in the CPU's memory.
status copy_range(port& way, const tensor_view& destination, const tensor_view& source,
                  byte_range range, const copy_kernels& kernels, const stop_check& stopped = {});

/// `strided_copy` for two tensors that match, on any devices, after the work on their streams.
status copy_tensor(const tensor_view& destination, const tensor_view& source,
                   const copy_kernels& kernels, const stop_check& stopped = {});

} // namespace towpath::gpu
