#pragma once

#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/core/gpu/port.hpp>

namespace towpath::gpu {

/// A paged copy, as its kernel reads it.
class tile_tables {
public:
  tile_tables(const packed_layout& layout, std::span<const std::int64_t> pages,
              const packed_records& packed);

  std::uint32_t unit() const;
  bool can_hash() const { return whole_chunks_ && unit() == sizeof(two_words); }

  std::uint32_t group_count() const { return static_cast<std::uint32_t>(groups.size()); }
  std::uint32_t record_count() const { return static_cast<std::uint32_t>(records.size()); }

  /// How many of a record's items and bytes come before this group, which may be one past the last.
  std::uint32_t items_before(std::uint32_t group) const;
  std::uint64_t bytes_before(std::uint32_t group) const;

  /// Where a record's first byte to move is. There must be one.
  address start_of(std::uint32_t record) const;

  /// Queues one copy of the tables to the GPU, and points `work` at them. They begin with
  /// `checksums` zeros. Returns where that beginning is in pinned memory.
  result<address> upload(lane& mine, std::size_t checksums, tile_job& work) const;

  std::vector<tile_entry> groups;
  std::vector<record_entry> records;
  std::vector<span_entry> spans;

private:
  void add(const tile_group& group);

  std::uint32_t items_ = 0;
  std::uint64_t bytes_ = 0;
  /// Of the last group in a record.
  std::uint64_t end_ = 0;
  std::uint64_t alignment_bits_ = sizeof(two_words);
  bool whole_chunks_ = true;
};

} // namespace towpath::gpu
