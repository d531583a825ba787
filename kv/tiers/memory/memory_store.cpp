#include <towpath/kv/tiers/memory/memory_store.hpp>

#include <towpath/kv/footprint.hpp>

#include <stdexcept>

namespace towpath::kv {

memory_store::memory_store(std::shared_ptr<arena> memory)
    : memory_(std::move(memory)),
      holes_(memory_->bytes().size() / footprint(1) * footprint(1), arena::segment_bytes) {
  overflow_.ensure(1);
}

location_list memory_store::apply(const tier_order& order) {
  for (const auto& [block, bytes] : order.changes)
    if (bytes == 0)
      release(block);
    else
      reserve(block, bytes);
  location_list found{memory_->id()};
  found.locations.reserve(order.locate.size());
  found.extents.reserve(order.locate.size());
  for (const auto block : order.locate) {
    const auto before = found.extents.size();
    found.extents.push_back(first_[block].where);
    for (auto row = first_[block].next; row != 0; row = overflow_[row].next)
      found.extents.push_back(overflow_[row].where);
    found.locations.push_back({memory_->generation(block), block,
                               static_cast<std::uint32_t>(found.extents.size() - before)});
  }
  return found;
}

void memory_store::release(block_id block) {
  memory_->advance(block);
  const auto give_back = [this](const extent& where) {
    holes_.release({arena::offset_of(where), where.size});
  };
  give_back(first_[block].where);
  for (auto row = first_[block].next; row != 0;) {
    give_back(overflow_[row].where);
    const auto freed = row;
    row = std::exchange(overflow_[freed].next, free_overflow_);
    free_overflow_ = freed;
  }
}

void memory_store::reserve(block_id block, std::uint64_t bytes) {
  if (bytes > holes_.free_bytes())
    throw std::logic_error{"the leader ordered more than the tier's budget"};
  const auto take = [&] {
    const auto hole = holes_.allocate_up_to(bytes);
    bytes -= hole.size;
    return piece{arena::extent_at(hole.offset, hole.size), 0};
  };
  first_.ensure(block + std::size_t{1});
  first_[block] = take();
  std::uint32_t last = 0;
  while (bytes != 0) {
    const auto row =
        free_overflow_ != 0 ? free_overflow_ : static_cast<std::uint32_t>(overflow_.size());
    overflow_.ensure(row + std::size_t{1});
    free_overflow_ = std::exchange(overflow_[row], take()).next;
    (last == 0 ? first_[block] : overflow_[last]).next = row;
    last = row;
  }
}

} // namespace towpath::kv
