#pragma once

// Internal. It is installed only because the transport interface includes it.

#include <towpath/core/copy/copy_plan.hpp>

#include <functional>

#include <sys/uio.h>

// A tensor as the stream of its bytes in row-major order. Positions are multiples of its elements.
namespace towpath {

struct byte_range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t size() const { return end - begin; }

  /// How many pieces of `piece_bytes` it has, and one of them.
  std::size_t pieces(std::uint64_t piece_bytes = copy_piece_bytes) const;
  byte_range piece(std::size_t index, std::uint64_t piece_bytes = copy_piece_bytes) const;
};

/// Whether the stream's runs of adjacent bytes are long enough to be worth a system call's iovec
/// each. One piece of such a tensor has fewer runs than a call can take.
bool has_long_runs(const tensor_view& tensor);

std::vector<iovec> runs_of(const tensor_view& tensor, byte_range range);

/// The lowest and highest addresses that a tensor with elements touches, as offsets from its
/// `data`.
std::pair<std::int64_t, std::int64_t> reach_of(const tensor_view& tensor);

/// Copies one range of the streams of two tensors that have the same size, and any shapes.
void copy_range(const tensor_view& destination, const tensor_view& source, byte_range range,
                const copy_plan& plan);

/// Has `fill` write one piece of the stream: in place, or through a buffer if the runs are short.
status fill_piece(const tensor_view& destination, byte_range piece, const copy_kernel& kernel,
                  const std::function<status(std::vector<iovec>)>& fill);

/// The two halves of `copy_range`, for `range.size()` bytes at `flat`.
void gather(std::byte* flat, const tensor_view& source, byte_range range, const copy_plan& plan);
void scatter(const tensor_view& destination, const std::byte* flat, byte_range range,
             const copy_plan& plan);

/// Runs `work` on each piece of `range`, on up to `threads` threads, until one fails or `stopped`.
status for_each_piece(byte_range range, unsigned threads, const std::function<bool()>& stopped,
                      const std::function<status(byte_range)>& work);

} // namespace towpath
