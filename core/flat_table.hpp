#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <new>
#include <type_traits>

namespace towpath {

/// An array of plain rows that start as zero bytes. Unlike a vector it grows without copying, so
/// a table of millions of rows never needs twice its memory and never pauses.
template <class Row>
class flat_table {
  static_assert(std::is_trivially_copyable_v<Row>);

public:
  /// Makes `size()` at least `rows`. References to rows do not survive this. Like `new`, it falls
  /// back on the memory reserve before it throws.
  void ensure(std::size_t rows) {
    while (!try_ensure(rows))
      if (!spend_memory_reserve())
        throw std::bad_alloc{};
  }

  /// The same for growth that can wait.
  bool try_ensure(std::size_t rows) {
    const auto bytes = round_up(rows * sizeof(Row), page_size);
    if (bytes > memory_.size() && !memory_.grow(std::max(bytes, memory_.size() * 2)) &&
        !memory_.grow(bytes))
      return false;
    size_ = std::max(size_, rows);
    return true;
  }

  Row& operator[](std::size_t row) { return reinterpret_cast<Row*>(memory_.data())[row]; }

  const Row& operator[](std::size_t row) const {
    return reinterpret_cast<const Row*>(memory_.data())[row];
  }

  std::size_t size() const { return size_; }

private:
  mapping memory_;
  std::size_t size_ = 0;
};

} // namespace towpath
