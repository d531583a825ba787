#include <towpath/kv/tiers/carry_out.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>

#include <atomic>

namespace towpath::kv {
namespace {

/// Whether the bytes at `place` are still the block that the leader meant.
bool is_current(const location& place, const arena& memory) {
#if !defined(__SANITIZE_THREAD__)
  // Keeps earlier loads of the bytes ahead of the guard's. TSan has no model for a fence.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  return memory.generation(place.guard) == place.generation;
}

std::uint64_t checksum_of_pieces(std::span<const iovec> pieces) {
  if (pieces.size() == 1)
    return checksum_of({static_cast<const std::byte*>(pieces[0].iov_base), pieces[0].iov_len});
  running_checksum sum;
  sum.add(pieces);
  return sum.value();
}

std::span<std::uint64_t> cells_at(std::span<std::uint64_t> all, const block_space& space,
                                  std::size_t at) {
  return all.subspan(at * space.cells, space.cells);
}

/// Whether the leader can act on what a medium said of a write without trying it again at once.
bool is_settled(const block_io& written) {
  return written.outcome == block_outcome::no_room || written.outcome == block_outcome::unfit ||
         (written.outcome == block_outcome::done && written.block.record != record_id{}) ||
         (written.outcome == block_outcome::superseded && !written.is_current());
}

status write(medium& store, const storage_order& order, const arena& memory,
             storage_report& report) {
  auto pieces = pieces_of(order, memory);
  auto cells = order.checksums;
  std::vector<block_io> blocks;
  std::vector<std::size_t> positions;
  blocks.reserve(pieces.size());
  positions.reserve(pieces.size());
  report.records.resize(pieces.size());
  for (std::size_t at = 0; at < pieces.size(); ++at) {
    const auto& place = order.memory.locations[at];
    const auto checksum = checksum_of_pieces(pieces[at]);
    // Past this check the checksum is that of the right bytes, so a write that tears is a miss.
    if (!is_current(place, memory)) {
      report.blocks[at] = block_outcome::superseded;
      continue;
    }
    positions.push_back(at);
    blocks.push_back({order.blocks[at],
                      std::move(pieces[at]),
                      {order.blocks[at].key, checksum, cells_at(cells, order.space, at)},
                      [&place, &memory] { return is_current(place, memory); }});
  }
  auto outcome = blocks.empty() ? status{} : store.write(order.space, blocks);
  for (std::size_t at = 0; at < blocks.size(); ++at)
    if (is_settled(blocks[at])) {
      report.blocks[positions[at]] = blocks[at].outcome;
      report.records[positions[at]] = blocks[at].block.record;
    } else if (outcome) {
      outcome =
          fail(errc::io, "its write succeeded, but left a block with no outcome or no record");
    }
  return outcome;
}

status read(medium& store, const storage_order& order, const arena& memory,
            storage_report& report) {
  auto pieces = pieces_of(order, memory);
  report.checksums.resize(pieces.size() * order.space.cells);
  std::vector<block_io> blocks;
  blocks.reserve(pieces.size());
  for (std::size_t at = 0; at < pieces.size(); ++at)
    blocks.push_back({order.blocks[at],
                      std::move(pieces[at]),
                      {.cells = cells_at(report.checksums, order.space, at)}});
  auto outcome = store.read(order.space, blocks);
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    const auto& each = blocks[at];
    const bool wrong = each.outcome == block_outcome::done &&
                       (each.checksums.key != order.blocks[at].key ||
                        each.checksums.whole != checksum_of_pieces(each.pieces));
    report.blocks[at] = wrong ? block_outcome::damaged : each.outcome;
  }
  return outcome;
}

status run(medium& store, const storage_order& order, const arena& memory, storage_report& report) {
  switch (order.verb) {
  case storage_verb::write:
    return write(store, order, memory, report);
  case storage_verb::read:
    return read(store, order, memory, report);
  case storage_verb::list: {
    TOWPATH_TRY(found, store.list(never));
    if (order.choose)
      report.kept = order.choose(found);
    report.found = std::move(found);
    return {};
  }
  case storage_verb::purge: {
    TOWPATH_TRY(count, store.purge([&order](const block_space& space) {
      return matches(order.filter, space);
    }));
    report.purged = count;
    return {};
  }
  default:
    return store.sync(order.verb == storage_verb::flush);
  }
}

} // namespace

storage_report carry_out(medium& store, const storage_order& order, const arena& memory) {
  storage_report report{.blocks = std::vector<block_outcome>(order.blocks.size())};
  report.outcome = guarded([&] { return run(store, order, memory, report); });
  report.capacity = store.capacity();
  return report;
}

std::vector<std::vector<iovec>> pieces_of(const storage_order& order, const arena& memory) {
  std::vector<std::vector<iovec>> blocks;
  std::span rest{order.memory.extents};
  for (const auto& place : order.memory.locations) {
    auto& pieces = blocks.emplace_back();
    auto left = order.space.block_bytes;
    for (const auto& each : rest.first(place.extents))
      if (const auto size = std::min<std::uint64_t>(each.size, left); size != 0) {
        pieces.push_back({memory.bytes().data() + arena::offset_of(each), size});
        left -= size;
      }
    rest = rest.subspan(place.extents);
  }
  return blocks;
}

} // namespace towpath::kv
