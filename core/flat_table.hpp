#pragma once

#include <towpath/core/os/mapping.hpp>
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
  /// Makes `size()` at least `rows`. References to rows do not survive this.
  void ensure(std::size_t rows) {
    const auto bytes = rows * sizeof(Row);
    if (bytes > memory_.size() &&
        !memory_.grow(round_up(std::max(bytes, memory_.size() * 2), page_size)))
      throw std::bad_alloc{};
    size_ = std::max(size_, rows);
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
