#pragma once

#include <towpath/messages/transfer.hpp>
#include <towpath/transports/arena_ranges.hpp>

namespace towpath {

namespace gpu {
struct lane;
} // namespace gpu

/// Cuts a transfer into batches that fit a buffer, and packs or unpacks them there. A batch has the
/// same tiles of some adjacent records, so it may be many small records or part of a large one.
/// All batches of a stage come before those of the next.
class record_batches {
public:
  /// Only a batch of one tile can be larger than `batch_bytes`. `request` must have been checked,
  /// and must outlive this.
  record_batches(const transfer_request& request, std::uint64_t batch_bytes);

  static std::uint64_t largest_tile(const packed_layout& layout);

  std::size_t size() const { return batches_.size(); }
  std::uint64_t bytes_of(std::size_t index) const;
  std::uint64_t largest() const { return largest_; }

  /// For each stage, the number of batches up to its end. A request without stages has one.
  std::span<const std::size_t> stage_ends() const { return stage_ends_; }

  /// Adds where a batch lies in the peer's arena. In the buffer, these ranges lie end to end.
  void add_ranges(std::size_t index, std::vector<remote_range>& ranges) const;

  /// Copies between the caller's pages and `buffer`: on `lane` if there is one, and else on up to
  /// `threads` threads, where zero means as many as pay.
  status copy(std::size_t index, std::byte* buffer, gpu::lane* lane, unsigned threads,
              const gpu::stop_check& stopped);

  /// Of all that has been copied, for each record.
  std::vector<std::uint64_t> take_checksums() { return std::move(checksums_); }

private:
  /// Some tiles of each record. Its checksums are numbered from `first_checksum` on.
  struct slice {
    packed_layout layout;
    std::uint64_t bytes = 0;
    std::uint32_t first_checksum = 0;
  };

  struct batch {
    std::size_t slice;
    std::size_t first_record;
    std::size_t records;
  };

  void add_stage(std::span<const tile_group> groups, std::uint64_t batch_bytes);
  void add_slice(slice made, std::uint64_t batch_bytes);

  const transfer_request& request_;
  std::vector<std::size_t> first_extents_;
  std::vector<slice> slices_;
  std::vector<batch> batches_;
  std::vector<std::size_t> stage_ends_;
  std::uint64_t largest_ = 0;
  std::vector<std::uint64_t> checksums_;
};

} // namespace towpath
