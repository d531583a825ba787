#pragma once

#include <towpath/core/time.hpp>

#include <string>

namespace towpath::cli {

/// A bar on stderr, drawn only if that is a terminal, and wiped at the end.
class progress_bar {
public:
  progress_bar(std::string label, std::size_t total);
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;
  ~progress_bar();

  /// Counts one more as done.
  void step();

private:
  std::string label_;
  std::size_t total_;
  std::size_t done_ = 0;
  bool visible_;
  time_point next_draw_;
};

} // namespace towpath::cli
