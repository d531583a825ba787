#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <set>

namespace towpath {

struct range {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

/// Hands out ranges of an address space by best fit, and joins them when they return.
class range_allocator {
public:
  /// No range crosses a multiple of `segment`.
  explicit range_allocator(std::uint64_t capacity, std::uint64_t segment = UINT64_MAX);

  std::optional<range> allocate(std::uint64_t size);

  /// As `allocate`, at a multiple of `alignment`. It may overlook a hole that only just fits.
  std::optional<range> allocate_aligned(std::uint64_t size, std::uint64_t alignment);

  /// As `allocate`, but settles for the largest hole. There must be one.
  range allocate_up_to(std::uint64_t size);

  /// Takes this very range, if all of it is free.
  bool take_exactly(range wanted);

  /// Also adds space that it has not had before.
  void release(range given);

  std::uint64_t free_bytes() const { return free_; }

private:
  using by_size = std::pmr::set<std::pair<std::uint64_t, std::uint64_t>>;

  range take(by_size::iterator hole, std::uint64_t size);
  void add_hole(range hole);

  std::uint64_t segment_;
  std::uint64_t free_;
  std::pmr::unsynchronized_pool_resource nodes_;
  /// The holes as offset to size, and as (size, offset).
  std::pmr::map<std::uint64_t, std::uint64_t> holes_{&nodes_};
  by_size sizes_{&nodes_};
};

} // namespace towpath
