#pragma once

#include <towpath/core/flat_table.hpp>

namespace towpath::kv {

/// The larger table that a hash table will move to. Its first few insertions would touch all of its
/// pages at once, which can take a tenth of a second, so those are paged in beforehand, in steps.
template <class Row>
class next_table {
public:
  /// Pages in `bytes` more of a table of `rows`. Returns whether that is ready. It never is while
  /// there is no memory for it.
  bool prepare(std::size_t rows, std::size_t bytes) {
    if (!rows_.try_ensure(rows))
      return false;
    const auto end = std::min(ready_ + divide_up(bytes, sizeof(Row)), rows_.size());
    std::fill(&rows_[0] + ready_, &rows_[0] + end, Row{});
    ready_ = end;
    return ready_ == rows_.size();
  }

  /// For a caller that cannot wait, it need not be ready.
  flat_table<Row> take(std::size_t rows) {
    rows_.ensure(rows);
    ready_ = 0;
    return std::exchange(rows_, {});
  }

private:
  flat_table<Row> rows_;
  std::size_t ready_ = 0;
};

} // namespace towpath::kv
