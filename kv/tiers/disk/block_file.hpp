#pragma once

#include <towpath/actors/range_allocator.hpp>
#include <towpath/kv/tiers/disk/disk_file.hpp>
#include <towpath/kv/tiers/disk/disk_format.hpp>

#include <mutex>

namespace towpath::kv::disk {

/// The space and the headers of one file, which needs no other. Thread-safe.
///
/// Headers change in memory, and `sync` writes their pages. A header appears only after its data
/// has been written, and a page stops holding headers only after it has been written as zeros.
class block_file {
public:
  /// It grows or shrinks to `wanted_bytes`.
  block_file(std::unique_ptr<disk_file> file, std::uint64_t wanted_bytes)
      : file_(std::move(file)), wanted_bytes_(wanted_bytes) {}

  struct found_header {
    std::uint64_t position;
    block_header header;
  };

  /// Called once, first. Reads the maps and the header pages, and keeps the headers that are sound.
  std::vector<found_header> recover();

  disk_file& file() { return *file_; }

  /// What blocks and headers can take.
  std::uint64_t capacity() const;

  struct placement {
    std::vector<page_run> runs;
    range slot;
  };

  std::optional<placement> reserve(const block_space& space);
  void cancel(const placement& reserved);
  void publish(std::uint64_t position, const block_header& header);
  std::optional<block_header> header_at(std::uint64_t position) const;
  void erase(std::uint64_t position);

  /// Also takes more of the wanted size, if the file system has room by now.
  status sync(bool through_device_cache);

private:
  void grow();
  std::vector<std::uint64_t> read_maps(std::uint64_t pages);
  void read_headers(std::span<const std::uint64_t> pages, std::vector<found_header>& found);
  bool take_runs(const std::vector<page_run>& runs);
  void release_runs(std::span<const page_run> runs);
  std::optional<range> take_slot(std::uint64_t bytes);
  std::optional<block_header> decode_at(std::uint64_t position) const;
  void add_header_page(std::uint64_t page);
  void wipe(range slot);
  void mark_in_map(std::uint64_t page, bool has_headers);
  void retire_if_empty(std::uint64_t page);

  std::unique_ptr<disk_file> file_;
  std::uint64_t wanted_bytes_;
  /// Held while the file is resized or pages are written, and taken before `mutex_`.
  std::mutex sync_mutex_;

  mutable std::mutex mutex_;
  std::uint64_t pages_ = 0;
  std::uint64_t usable_pages_ = 0;
  range_allocator free_pages_{0};
  /// Bytes of the header pages, by their position in the file.
  range_allocator free_slots_{0, page_size};
  /// The label, the maps and the header pages.
  std::map<std::uint64_t, std::unique_ptr<page_image>> images_;
  std::set<std::uint64_t> dirty_;
};

} // namespace towpath::kv::disk
