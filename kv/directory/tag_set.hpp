#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace towpath::kv {

/// A set of keys' tags. It has many small tables that grow at different times, so that even with
/// millions of tags no insertion pauses for long.
class tag_set {
public:
  tag_set();
  tag_set(tag_set&&) noexcept;
  tag_set& operator=(tag_set&&) noexcept;
  ~tag_set();

  void insert(std::uint64_t tag);
  void erase(std::uint64_t tag);
  bool contains(std::uint64_t tag) const;
  std::uint64_t size() const { return size_; }

  /// Takes out whole tables until that makes at least `count` tags, or none is left.
  void take_some(std::size_t count, const std::function<void(std::uint64_t)>& visit);

private:
  struct table;

  std::vector<table> tables_;
  std::uint64_t size_ = 0;
};

} // namespace towpath::kv
