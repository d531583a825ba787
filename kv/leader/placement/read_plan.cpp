#include <towpath/kv/leader/placement/read_plan.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::kv {
namespace {

/// A node does not know a block's layers, so it moves plain bytes, and passes on the checksums that
/// they were stored with. A page is a byte of the arena, so any offset can be one.
std::shared_ptr<const packed_layout> layout_of(std::span<const extent> pieces, std::uint64_t bytes,
                                               const arena& memory) {
  auto layout = std::make_shared<packed_layout>(packed_layout{.checksums = 1});
  for (const auto& piece : pieces) {
    const auto size = static_cast<std::uint32_t>(
        std::min<std::uint64_t>(piece.size, bytes - layout->record_bytes));
    if (size == 0)
      break;
    layout->groups.push_back(
        {.data = memory.bytes().data() + (pieces.size() == 1 ? 0 : arena::offset_of(piece)),
         .page_stride = 1,
         .tiles = 1,
         .tile_stride = size,
         .rows = 1,
         .row_stride = size,
         .columns = size,
         .column_stride = 1,
         .element_bytes = 1,
         .packed_offset = layout->record_bytes});
    layout->record_bytes += size;
  }
  return layout;
}

} // namespace

result<std::vector<std::shared_ptr<transfer_request>>> plan_read(const block_read& order,
                                                                 const arena& memory) {
  TOWPATH_TRY(kernels, select_copy_kernels());
  std::vector<std::shared_ptr<transfer_request>> transfers;
  std::span local{order.local.extents};
  auto remote = order.remote.extents.begin();
  bool can_share = false;
  for (std::size_t at = 0; at < order.local.locations.size(); ++at) {
    const auto pieces = local.first(order.local.locations[at].extents);
    local = local.subspan(pieces.size());
    if (!std::exchange(can_share, pieces.size() == 1) || !can_share) {
      auto& added = *transfers.emplace_back(std::make_shared<transfer_request>());
      added.remote.owner = order.remote.owner;
      added.layout = layout_of(pieces, order.block_bytes, memory);
      added.kernels = kernels;
    }
    auto& transfer = *transfers.back();
    const auto& place = transfer.remote.locations.emplace_back(order.remote.locations[at]);
    transfer.remote.extents.insert(transfer.remote.extents.end(), remote, remote + place.extents);
    remote += place.extents;
    transfer.pages.push_back(can_share ? static_cast<std::int64_t>(arena::offset_of(pieces[0]))
                                       : 0);
  }
  return transfers;
}

} // namespace towpath::kv
