#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <type_traits>
#include <utility>
#include <vector>

namespace towpath {

/// An array of plain rows that start as zero bytes. Unlike a vector it grows without copying, so
/// a table of millions of rows never needs twice its memory and never pauses.
template <class Row>
class flat_table {
  static_assert(std::is_trivially_copyable_v<Row> && alignof(Row) <= alignof(std::max_align_t));

public:
  /// Makes `size()` at least `rows`. References to rows do not survive this. Like `new`, it falls
  /// back on the memory reserve before it throws.
  void ensure(std::size_t rows) {
    while (!try_ensure(rows))
      if (!spend_memory_reserve())
        move_to_heap(rows);
  }

  /// The same for growth that can wait.
  bool try_ensure(std::size_t rows) {
    if (rows <= size_)
      return true;
    if (const auto bytes = bytes_for(rows); bytes > capacity()) {
      if (!memory_.grow(std::max(bytes, capacity() * 2)) && !memory_.grow(bytes))
        return false;
      std::copy_n(heap_.data(), heap_.size(), memory_.data());
      heap_ = std::vector<std::byte>{};
      rows_ = reinterpret_cast<Row*>(memory_.data());
    }
    if (std::exchange(size_, rows) == rows - 1)
      page_in_ahead();
    return true;
  }

  Row& operator[](std::size_t row) { return rows_[row]; }
  const Row& operator[](std::size_t row) const { return rows_[row]; }

  std::size_t size() const { return size_; }

private:
  static std::size_t bytes_for(std::size_t rows) { return round_up(rows * sizeof(Row), page_size); }
  std::size_t capacity() const { return std::max(memory_.size(), heap_.size()); }

  /// Clearing a huge page can take milliseconds. The tables of one index would all reach their next
  /// with the same row, so each touches it at a distance of its own.
  void page_in_ahead() {
    const auto used = size_ * sizeof(Row);
    if (used < huge_page_size || !heap_.empty())
      return;
    const auto at = used + (reinterpret_cast<std::uintptr_t>(this) * 0x9e3779b97f4a7c15U >> 43U);
    if (at >= memory_.size() && !memory_.grow(memory_.size() * 2))
      return;
    rows_ = reinterpret_cast<Row*>(memory_.data());
    memory_.data()[at] = {};
  }

  /// A process that is over its limit on address space or on mappings gets no new one, whatever it
  /// frees. Its heap may still have room.
  void move_to_heap(std::size_t rows) {
    std::vector<std::byte> larger(bytes_for(rows));
    std::copy_n(reinterpret_cast<const std::byte*>(rows_), capacity(), larger.data());
    heap_ = std::move(larger);
    memory_ = {};
    rows_ = reinterpret_cast<Row*>(heap_.data());
  }

  // At most one of these two holds the rows.
  mapping memory_;
  std::vector<std::byte> heap_;
  Row* rows_ = nullptr;
  std::size_t size_ = 0;
};

} // namespace towpath
