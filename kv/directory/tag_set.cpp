#include <towpath/kv/directory/tag_set.hpp>

#include <tsl/robin_set.h>

#include <cmath>

namespace towpath::kv {
namespace {

constexpr unsigned table_bits = 7;
constexpr std::size_t table_count = std::size_t{1} << table_bits;

/// A table goes by the low bits.
std::size_t table_of(std::uint64_t tag) {
  return tag >> (64 - table_bits);
}

} // namespace

struct tag_set::table : tsl::robin_set<std::uint64_t> {};

tag_set::tag_set() = default;
tag_set::tag_set(tag_set&&) noexcept = default;
tag_set& tag_set::operator=(tag_set&&) noexcept = default;
tag_set::~tag_set() = default;

void tag_set::insert(std::uint64_t tag) {
  if (tables_.empty()) {
    tables_.resize(table_count);
    // All fill at the same pace, so their limits are spread over one doubling.
    for (std::size_t at = 0; at < table_count; ++at)
      tables_[at].max_load_factor(0.4F * std::exp2(static_cast<float>(at) / table_count));
  }
  size_ += tables_[table_of(tag)].insert(tag).second ? 1 : 0;
}

void tag_set::erase(std::uint64_t tag) {
  size_ -= tables_.empty() ? 0 : tables_[table_of(tag)].erase(tag);
}

bool tag_set::contains(std::uint64_t tag) const {
  return !tables_.empty() && tables_[table_of(tag)].contains(tag);
}

void tag_set::take_some(std::size_t count, const std::function<void(std::uint64_t)>& visit) {
  const auto before = size_;
  for (auto each = tables_.begin(); each != tables_.end() && before - size_ < count; ++each) {
    const auto taken = std::exchange(*each, {});
    for (const auto tag : taken)
      visit(tag);
    size_ -= taken.size();
  }
}

} // namespace towpath::kv
