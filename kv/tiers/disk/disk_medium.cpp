#include <towpath/kv/tiers/disk/disk_medium.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>

namespace towpath::kv::disk {
namespace {

// A record is a file's number and its header's position.
constexpr unsigned position_bits = 40;

// For reads, and for writes. Reads are checked as they end, which keeps the cores from refilling
// the device's queue at once, so theirs is deeper.
constexpr std::array window_bytes_per_device{64 * mib, 32 * mib};

std::uint64_t disk_footprint(const block_space& space) noexcept {
  const auto headers_per_page = std::max<std::uint64_t>(page_size / header_bytes(space, 1), 1);
  return round_up(space.block_bytes, page_size) + divide_up(page_size, headers_per_page);
}

/// One block's bytes as whole, aligned pages: in place as far as they allow, and then in a buffer.
class aligned_block {
public:
  explicit aligned_block(const std::vector<iovec>& pieces) {
    std::size_t buffered = 0;
    for (const auto& piece : pieces) {
      const std::span bytes{static_cast<std::byte*>(piece.iov_base), piece.iov_len};
      const bool aligned = reinterpret_cast<std::uintptr_t>(bytes.data()) % page_size == 0;
      const auto in_place = aligned && rest_.empty() ? bytes.size() / page_size * page_size : 0;
      if (in_place != 0)
        pages_.push_back(bytes.first(in_place));
      if (in_place != bytes.size())
        rest_.push_back(bytes.subspan(in_place));
      buffered += bytes.size() - in_place;
    }
    buffer_.resize(divide_up(buffered, page_size));
    if (buffered != 0)
      pages_.push_back(std::as_writable_bytes(std::span{buffer_}));
  }

  void fill_buffer() {
    auto into = std::as_writable_bytes(std::span{buffer_}).begin();
    for (const auto piece : rest_)
      into = std::copy_n(piece.data(), piece.size(), into);
  }

  void drain_buffer() const {
    auto from = std::as_bytes(std::span{buffer_});
    for (const auto piece : rest_) {
      std::copy_n(from.data(), piece.size(), piece.data());
      from = from.subspan(piece.size());
    }
  }

  void add_operations(std::span<const page_run> runs, std::vector<file_operation>& into) const {
    std::uint64_t used = 0;
    for (auto memory : pages_)
      while (!memory.empty()) {
        const auto size = std::min(memory.size(), runs[0].count * page_size - used);
        into.push_back({runs[0].first * page_size + used, memory.first(size)});
        memory = memory.subspan(size);
        used = (used + size) % (runs[0].count * page_size);
        runs = runs.subspan(used == 0 ? 1 : 0);
      }
  }

private:
  std::vector<std::span<std::byte>> pages_;
  std::vector<std::span<std::byte>> rest_;
  std::vector<page_image> buffer_;
};

/// One block of an order, on its way to or from a file.
struct block_move {
  block_io* io;
  std::size_t file;
  block_header header;
  aligned_block memory;
  range slot;
  int failure = 0;
};

/// Bounds what the devices work on at once. The orders behind it are ready to follow, so that the
/// devices never wait while a checksum is taken.
class device_window {
public:
  void enter(std::uint64_t bytes, std::uint64_t limit) {
    std::unique_lock lock{mutex_};
    opened_.wait(lock, [&] { return bytes_ < limit; });
    bytes_ += bytes;
    // Waking all would only send most of them back to sleep, so each passes on what room is left.
    const bool has_room = bytes_ < limit;
    lock.unlock();
    if (has_room)
      opened_.notify_one();
  }

  void leave(std::uint64_t bytes) {
    std::unique_lock lock{mutex_};
    bytes_ -= bytes;
    lock.unlock();
    opened_.notify_one();
  }

private:
  std::mutex mutex_;
  std::condition_variable opened_;
  std::uint64_t bytes_ = 0;
};

class disk_medium final : public medium, public std::enable_shared_from_this<disk_medium> {
public:
  disk_medium(std::vector<std::unique_ptr<block_file>> files, std::vector<unique_fd> locks,
              unsigned direct_threads)
      : locks_(std::move(locks)), files_(std::move(files)), direct_threads_(direct_threads) {}

  medium_traits traits() const override {
    medium_traits made{.name = "disk",
                       .source = kv_source::disk,
                       .footprint = disk_footprint,
                       .bytes_per_order = 8 * mib,
                       .blocks_per_order = 256,
                       .orders_in_flight = 16 * devices()};
    if (direct_threads_ != 0)
      made.locate = [self = weak_from_this()](record_id record, auto& places, auto& checksums) {
        const auto alive = self.lock();
        return alive && alive->locate(record, places, checksums);
      };
    return made;
  }

  std::uint64_t capacity() const override {
    std::uint64_t total = 0;
    for (const auto& each : files_)
      total += each->capacity();
    return total;
  }

  result<inventory> list(time_point) override {
    inventory all;
    std::map<block_space, std::uint32_t> spaces;
    std::vector<std::pair<std::uint64_t, stored_block>> blocks;
    for (std::size_t file = 0; file < files_.size(); ++file) {
      for (const auto& [position, header] : files_[file]->recover()) {
        const auto [space, fresh] = spaces.try_emplace(header.space, spaces.size());
        if (fresh)
          all.spaces.push_back(header.space);
        blocks.emplace_back(header.sequence,
                            stored_block{header.key, header.parent, header.written_at,
                                         record_of(file, position), space->second});
      }
      // A file that cannot be written to can still be read, and the next sync reports it.
      static_cast<void>(files_[file]->sync(false));
    }
    std::ranges::sort(blocks, {}, &decltype(blocks)::value_type::first);
    last_sequence_ = blocks.empty() ? 0 : blocks.back().first;
    all.blocks.reserve(blocks.size());
    for (const auto& each : blocks)
      all.blocks.push_back(each.second);
    return all;
  }

  void erase(std::span<const record_id> records) override {
    for (const auto record : records)
      files_[file_of(record)]->erase(position_of(record));
  }

  status write(const block_space& space, std::span<block_io> blocks) override {
    auto moves = place(space, blocks);
    run(file_direction::write, moves);
    status outcome;
    for (const auto& each : moves) {
      auto& file = *files_[each.file];
      if (each.failure == 0 && each.io->is_current()) {
        file.publish(each.slot.offset, each.header);
        each.io->outcome = block_outcome::done;
        each.io->block.record = record_of(each.file, each.slot.offset);
        continue;
      }
      file.cancel({each.header.runs, each.slot});
      if (each.failure == 0)
        each.io->outcome = block_outcome::superseded;
      else
        outcome = fail(errc::io, "cannot write to {}: {}", quote(file.file().name()),
                       describe_errno(each.failure));
    }
    return outcome;
  }

  status read(const block_space& space, std::span<block_io> blocks) override {
    std::vector<block_move> moves;
    for (auto& io : blocks) {
      const auto record = io.block.record;
      io.outcome = block_outcome::damaged;
      // An erased record's place may have gone to another block.
      if (auto header = files_[file_of(record)]->header_at(position_of(record));
          header && header->key == io.block.key && header->space == space)
        moves.push_back({&io, file_of(record), std::move(*header), aligned_block{io.pieces}});
    }
    run(file_direction::read, moves);
    for (const auto& each : moves) {
      if (each.failure != 0)
        continue;
      each.memory.drain_buffer();
      each.io->outcome = block_outcome::done;
      each.io->checksums.key = each.header.key;
      each.io->checksums.whole = each.header.data_checksum;
      std::ranges::copy(each.header.cell_checksums, each.io->checksums.cells.begin());
    }
    return {};
  }

  status sync(bool through_device_cache) override {
    status outcome;
    for (const auto& each : files_)
      if (auto synced = each->sync(through_device_cache); !synced)
        outcome = std::move(synced);
    return outcome;
  }

private:
  bool locate(record_id record, file_locations& places,
              std::vector<std::uint64_t>& checksums) const {
    auto& file = *files_[file_of(record)];
    const auto header = file.header_at(position_of(record));
    if (!header)
      return false;
    const auto path = std::ranges::find(places.paths, file.file().name());
    places.blocks.push_back({static_cast<std::uint32_t>(path - places.paths.begin()),
                             static_cast<std::uint32_t>(header->runs.size())});
    if (path == places.paths.end())
      places.paths.push_back(file.file().name());
    places.runs.insert(places.runs.end(), header->runs.begin(), header->runs.end());
    places.threads = direct_threads_;
    checksums.insert(checksums.end(), header->cell_checksums.begin(), header->cell_checksums.end());
    return true;
  }

  unsigned devices() const {
    return static_cast<unsigned>(std::clamp<std::size_t>(locks_.size(), 1, 4));
  }

  static record_id record_of(std::size_t file, std::uint64_t position) {
    return record_id{file << position_bits | position};
  }

  static std::size_t file_of(record_id record) {
    return static_cast<std::uint64_t>(record) >> position_bits;
  }

  static std::uint64_t position_of(record_id record) {
    return static_cast<std::uint64_t>(record) % (std::uint64_t{1} << position_bits);
  }

  bool could_hold(const block_space& space) {
    // A run ends at every map.
    const auto runs = 2 + space.block_bytes / page_size / pages_per_group;
    const bool fits = header_bytes(space, runs) <= page_size &&
                      std::ranges::any_of(files_, [&space](const auto& each) {
                        return round_up(space.block_bytes, page_size) <= each->capacity();
                      });
    if (!fits && !warned_.exchange(true))
      log(log_level::warning,
          "blocks of {} stay off the disk: one must fit a file of the pool, and its header, with "
          "the names and 8 bytes a head, must fit 4 KiB",
          quote(space.model));
    return fits;
  }

  /// Orders take the files in turn, so that all directories work at once.
  std::vector<block_move> place(const block_space& space, std::span<block_io> blocks) {
    std::vector<block_move> moves;
    if (!could_hold(space)) {
      for (auto& io : blocks)
        io.outcome = block_outcome::unfit;
      return moves;
    }
    auto file = next_file_++ % files_.size();
    for (auto& io : blocks) {
      aligned_block bytes{io.pieces};
      auto room = files_[file]->reserve(space);
      for (std::size_t tried = 1; !room && tried < files_.size(); ++tried)
        room = files_[file = (file + 1) % files_.size()]->reserve(space);
      if (!room) {
        io.outcome = block_outcome::no_room;
        continue;
      }
      bytes.fill_buffer();
      const auto& block = io.block;
      const auto cells = io.checksums.cells;
      moves.push_back({&io,
                       file,
                       {++last_sequence_,
                        block.key,
                        block.parent,
                        block.written_at,
                        io.checksums.whole,
                        space,
                        {cells.begin(), cells.end()},
                        std::move(room->runs)},
                       std::move(bytes),
                       room->slot});
    }
    return moves;
  }

  void run(file_direction direction, std::vector<block_move>& moves) {
    std::ranges::stable_sort(moves, {}, &block_move::file);
    for (auto first = moves.begin(), last = first; first != moves.end(); first = last) {
      std::vector<file_operation> operations;
      std::vector<block_move*> owners;
      for (; last != moves.end() && last->file == first->file; ++last) {
        last->memory.add_operations(last->header.runs, operations);
        owners.resize(operations.size(), &*last);
      }
      const auto way = static_cast<std::size_t>(direction);
      auto& window = windows_.at(way);
      const auto bytes = (last - first) * first->header.space.block_bytes;
      window.enter(bytes, devices() * window_bytes_per_device.at(way));
      files_[first->file]->file().run(direction, operations);
      window.leave(bytes);
      for (std::size_t at = 0; at < operations.size(); ++at)
        owners[at]->failure = std::max(owners[at]->failure, operations[at].failure);
    }
  }

  std::vector<unique_fd> locks_;
  std::vector<std::unique_ptr<block_file>> files_;
  unsigned direct_threads_;
  /// For reads, and for writes.
  std::array<device_window, 2> windows_;
  std::atomic<std::size_t> next_file_{0};
  std::atomic<std::uint64_t> last_sequence_{0};
  std::atomic<bool> warned_{false};
};

} // namespace

std::shared_ptr<medium> make_disk_medium(std::vector<std::unique_ptr<block_file>> files,
                                         std::vector<unique_fd> locks, unsigned direct_threads) {
  return std::make_shared<disk_medium>(std::move(files), std::move(locks), direct_threads);
}

} // namespace towpath::kv::disk
