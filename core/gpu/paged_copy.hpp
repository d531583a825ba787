#pragma once

#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/core/gpu/access.hpp>

namespace towpath::gpu {

struct lane;

struct paged_copy_options {
  /// If not empty, there is a launch and an event for each stage, which ends before this group.
  std::span<const std::uint32_t> stage_ends;
  std::function<void(std::size_t stage)> on_stage;
  bool checksums = true;
};

/// Whether the kernel takes the checksums itself, given records that are aligned to 16 bytes.
/// Otherwise the CPU does, and must be able to read the records.
bool hashes_on_gpu(const packed_layout& layout);

/// `packed_copy` in one launch, for tensors on a GPU and records there or in pinned memory. Returns
/// once the GPU has let go.
result<std::vector<std::uint64_t>>
paged_copy(lane& mine, copy_direction direction, const packed_layout& layout,
           std::span<const std::int64_t> pages, const packed_records& records,
           const copy_kernels& kernels, const paged_copy_options& options = {});

} // namespace towpath::gpu
