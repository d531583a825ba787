#pragma once

#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/core/gpu/access.hpp>

namespace towpath::gpu {

struct lane;

/// Memory that is pinned in parts of one size. No copy may go from one part into the next.
struct pinned_segments {
  const std::byte* start = nullptr;
  std::uint64_t bytes_each = UINT64_MAX;
};

struct paged_copy_options {
  /// If not empty, the groups go in stages, each of which ends before this group.
  std::span<const std::uint32_t> stage_ends;
  /// Runs for each stage in turn, once all its bytes have arrived.
  std::function<void(std::size_t stage)> on_stage;
  bool checksums = true;
  /// Without these, records in pinned memory must all lie in one allocation.
  pinned_segments segments;
  /// Asked between pieces.
  stop_check stopped;
};

/// Whether the kernel takes the checksums itself, given records that are aligned to 16 bytes.
/// Otherwise the CPU does, and must be able to read the records.
bool hashes_on_gpu(const packed_layout& layout);

/// `packed_copy` for tensors on a GPU, and records that are all there or all in pinned memory.
/// Returns once the GPU has let go.
///
/// Records on the GPU take one launch a stage. Pinned ones pass through the lane's `scratch` a
/// piece at a time: the copy engine takes one across the bus while the kernel works on the next.
result<std::vector<std::uint64_t>>
paged_copy(lane& mine, copy_direction direction, const packed_layout& layout,
           std::span<const std::int64_t> pages, const packed_records& records,
           const copy_kernels& kernels, const paged_copy_options& options = {});

} // namespace towpath::gpu
