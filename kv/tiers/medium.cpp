#include <towpath/kv/tiers/medium.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>

#include <atomic>

namespace towpath::kv {
namespace {

status run(medium& store, const storage_order& order, const arena& memory, storage_report& report) {
  switch (order.verb) {
  case storage_verb::write:
    report.records.resize(order.blocks.size());
    return store.write(order, memory, report);
  case storage_verb::read:
    report.checksums.resize(order.blocks.size() * order.space.cells);
    return store.read(order, memory, report);
  case storage_verb::list: {
    TOWPATH_TRY(found, store.list(never));
    report.found = std::move(found);
    return {};
  }
  default:
    return store.sync(order.verb == storage_verb::flush);
  }
}

} // namespace

storage_report carry_out(medium& store, const storage_order& order, const arena& memory) {
  storage_report report{.blocks = std::vector<block_outcome>(order.blocks.size())};
  try {
    report.outcome = run(store, order, memory, report);
  } catch (const std::bad_alloc&) {
    report.outcome = fail(errc::out_of_memory, "there is no memory for its buffers");
  }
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

} // namespace towpath::kv
