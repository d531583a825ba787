#include <towpath/core/gpu/paged_copy.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/copy_pieces.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <deque>

namespace towpath::gpu {
namespace {

// Enough for the GPU to have work while this thread wakes, and few enough for a stop to be prompt.
constexpr std::size_t max_pieces_queued = 6;

/// Queues the pieces of one copy. Kernels go on the lane's background stream and the copy engine's
/// work on its other one. Pieces take the two halves of the scratch in turn, and events order the
/// streams, so the CPU is not needed between one piece and the next.
class piece_pipeline {
public:
  piece_pipeline(lane& mine, const tile_tables& tables, const tile_job& whole,
                 const paged_copy_options& options)
      : lane_(mine), tables_(tables), whole_(whole), options_(options) {}

  /// Leaves the last piece to whoever finishes the lane, unless a stage ends with it.
  status run() {
    const bool crosses_bus = records_are_pinned();
    const auto pieces = cut_into_pieces(tables_, options_.stage_ends, crosses_bus);
    if (crosses_bus)
      reserve_scratch(pieces);
    for (const auto& piece : pieces) {
      if (queued_.size() == max_pieces_queued)
        TOWPATH_CHECK(await_oldest());
      if (options_.stopped && options_.stopped())
        return transfer_stopped();
      TOWPATH_TRY(last, queue(piece));
      if (&piece == &pieces.back() && !has_stages())
        break;
      TOWPATH_TRY(ended, last->record());
      queued_.push_back({ended, piece.stages_done});
      if (last_half_ != nullptr)
        last_half_->freed = ended;
    }
    while (!queued_.empty())
      TOWPATH_CHECK(await_oldest());
    report_stages(options_.stage_ends.size());
    return {};
  }

private:
  struct half {
    address start = 0;
    std::shared_ptr<event> freed;
  };

  struct queued_piece {
    std::shared_ptr<event> ended;
    std::size_t stages_done;
  };

  bool has_stages() const { return !options_.stage_ends.empty() && options_.on_stage; }

  bool records_are_pinned() const {
    if (tables_.spans.empty())
      return false;
    const auto found = lane_.hardware.allocation_of(tables_.start_of(0));
    return found && found->on_host;
  }

  /// An engine may have left no memory on its GPU. The kernel then crosses the bus itself.
  void reserve_scratch(const std::vector<copy_piece>& pieces) {
    const auto each = round_up(std::ranges::max(pieces, {}, &copy_piece::bytes).bytes(), kib);
    if (each < min_copy_bytes)
      return;
    if (const auto scratch = lane_.scratch.of_size(std::min<std::size_t>(pieces.size(), 2) * each))
      halves_ = {half{*scratch}, half{*scratch + each}};
  }

  /// Returns the stream on which the piece ends.
  result<stream*> queue(const copy_piece& piece) {
    auto work = whole_;
    work.first_record = piece.first_record;
    work.record_count = piece.records;
    work.first_item = tables_.items_before(piece.first_group);
    work.items_per_record = tables_.items_before(piece.end_group) - work.first_item;
    auto& kernels = *lane_.background;
    auto& bus = *lane_.queue;
    auto& buffer = halves_[turns_ % 2];
    const auto copies = buffer.start == 0
                            ? std::vector<row_copy>{}
                            : copies_to_records(tables_, piece, buffer.start, options_.segments);
    last_half_ = copies.empty() ? nullptr : &buffer;
    if (copies.empty()) {
      TOWPATH_CHECK(kernels.launch(work));
      return &kernels;
    }
    ++turns_;
    work.dense_stride = piece.record_bytes;
    work.dense_origin = buffer.start - tables_.bytes_before(piece.first_group);
    auto& filling = work.pack ? kernels : bus;
    auto& emptying = work.pack ? bus : kernels;
    if (buffer.freed)
      TOWPATH_CHECK(filling.wait_for(*buffer.freed));
    TOWPATH_CHECK(work.pack ? kernels.launch(work) : cross(copies));
    TOWPATH_TRY(filled, filling.record());
    TOWPATH_CHECK(emptying.wait_for(*filled));
    TOWPATH_CHECK(work.pack ? cross(copies) : kernels.launch(work));
    return &emptying;
  }

  status cross(const std::vector<row_copy>& copies) const {
    for (auto each : copies) {
      if (!whole_.pack) {
        std::swap(each.to, each.from);
        std::swap(each.to_pitch, each.from_pitch);
      }
      TOWPATH_CHECK(each.rows == 1 ? lane_.queue->copy(each.to, each.from, each.width)
                                   : lane_.queue->copy_rows(each));
    }
    return {};
  }

  status await_oldest() {
    TOWPATH_CHECK(queued_.front().ended->wait());
    report_stages(queued_.front().stages_done);
    queued_.pop_front();
    return {};
  }

  void report_stages(std::size_t done) {
    while (has_stages() && reported_ < done)
      options_.on_stage(reported_++);
  }

  lane& lane_;
  const tile_tables& tables_;
  const tile_job& whole_;
  const paged_copy_options& options_;
  std::array<half, 2> halves_;
  std::size_t turns_ = 0;
  /// The one that the latest piece went through, if any.
  half* last_half_ = nullptr;
  std::deque<queued_piece> queued_;
  std::size_t reported_ = 0;
};

} // namespace

bool hashes_on_gpu(const packed_layout& layout) {
  return tile_tables{layout, {}, {}}.can_hash();
}

result<std::vector<std::uint64_t>>
paged_copy(lane& mine, copy_direction direction, const packed_layout& layout,
           std::span<const std::int64_t> pages, const packed_records& records,
           const copy_kernels& kernels, const paged_copy_options& options) {
  const tile_tables tables{layout, pages, records};
  const bool hashes = options.checksums && tables.can_hash();
  std::vector<std::uint64_t> checksums(hashes ? pages.size() * layout.checksums : 0);
  tile_job work{.group_count = tables.group_count(),
                .unit = tables.unit(),
                .pack = direction == copy_direction::pack,
                .checksums_per_record = layout.checksums};
  const auto table = tables.upload(mine, checksums.size(), work);
  // The lane is finished even if `on_stage` throws, since the GPU may still use the caller's
  // memory.
  auto outcome = table ? guarded([&] {
    return piece_pipeline{mine, tables, work, options}.run();
  })
                       : table.error();
  if (outcome && !checksums.empty())
    outcome = mine.background->copy(*table, work.checksums, std::span{checksums}.size_bytes());
  TOWPATH_CHECK(mine.finish(outcome));
  if (options.checksums && !hashes)
    return packed_checksums(layout, records, kernels);
  std::copy_n(reinterpret_cast<const std::uint64_t*>(pointer_to(*table)), checksums.size(),
              checksums.begin());
  return checksums;
}

} // namespace towpath::gpu
