#include <towpath/actors/range_allocator.hpp>

#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath {

range_allocator::range_allocator(std::uint64_t capacity, std::uint64_t segment)
    : segment_(segment), free_(capacity) {
  for (std::uint64_t offset = 0; offset < capacity;) {
    const auto size = std::min(segment, capacity - offset);
    add_hole({offset, size});
    offset += size;
  }
}

std::optional<range> range_allocator::allocate(std::uint64_t size) {
  const auto hole = sizes_.lower_bound({size, 0});
  if (hole == sizes_.end())
    return std::nullopt;
  return take(hole, size);
}

std::optional<range> range_allocator::allocate_aligned(std::uint64_t size,
                                                       std::uint64_t alignment) {
  for (const auto least : {size, size + alignment - 1})
    if (const auto hole = sizes_.lower_bound({least, 0}); hole != sizes_.end())
      if (const range wanted{round_up(hole->second, alignment), size};
          wanted.offset + size <= hole->second + hole->first && take_exactly(wanted))
        return wanted;
  return std::nullopt;
}

range range_allocator::allocate_up_to(std::uint64_t size) {
  if (const auto whole = allocate(size))
    return *whole;
  const auto largest = std::prev(sizes_.end());
  return take(largest, largest->first);
}

bool range_allocator::take_exactly(range wanted) {
  const auto after = holes_.upper_bound(wanted.offset);
  if (after == holes_.begin())
    return false;
  const auto [offset, size] = *std::prev(after);
  const auto end = wanted.offset + wanted.size;
  if (end > offset + size)
    return false;
  sizes_.erase({size, offset});
  holes_.erase(offset);
  if (offset < wanted.offset)
    add_hole({offset, wanted.offset - offset});
  if (end < offset + size)
    add_hole({end, offset + size - end});
  free_ -= wanted.size;
  return true;
}

void range_allocator::release(range given) {
  free_ += given.size;
  auto next = holes_.lower_bound(given.offset);
  const auto end = given.offset + given.size;
  if (next != holes_.end() && next->first == end && end % segment_ != 0) {
    given.size += next->second;
    sizes_.erase({next->second, next->first});
    next = holes_.erase(next);
  }
  if (next != holes_.begin() && given.offset % segment_ != 0) {
    const auto before = std::prev(next);
    if (before->first + before->second == given.offset) {
      given = {before->first, before->second + given.size};
      sizes_.erase({before->second, before->first});
      holes_.erase(before);
    }
  }
  add_hole(given);
}

range range_allocator::take(by_size::iterator hole, std::uint64_t size) {
  const auto [hole_size, offset] = *hole;
  sizes_.erase(hole);
  holes_.erase(offset);
  if (hole_size > size)
    add_hole({offset + size, hole_size - size});
  free_ -= size;
  return {offset, size};
}

void range_allocator::add_hole(range hole) {
  holes_.emplace(hole.offset, hole.size);
  sizes_.emplace(hole.size, hole.offset);
}

} // namespace towpath
