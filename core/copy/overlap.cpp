#include <towpath/core/copy/overlap.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <array>
#include <numeric>

namespace towpath {
namespace {

// A few milliseconds.
constexpr std::int64_t search_limit = 1 << 18;

/// Adds `stride` times any number from 0 to `last` to an address.
struct term {
  std::int64_t stride;
  std::int64_t last;
};

/// Terms with positive strides, the smallest first. The first one has the stride 1.
class term_list {
public:
  explicit term_list(std::int64_t slack) { terms_[0] = {1, slack}; }

  void add(term next) {
    auto at = size_++;
    for (; terms_[at - 1].stride > next.stride; --at)
      terms_[at] = terms_[at - 1];
    terms_[at] = next;
  }

  term take_largest() { return terms_[--size_]; }
  std::span<const term> all() const { return std::span{terms_}.first(size_); }

  /// The largest sum.
  std::int64_t reach() const {
    std::int64_t sum = 0;
    for (const auto& each : all())
      sum += each.stride * each.last;
    return sum;
  }

  /// Joins neighbours whose sums together are those of one term.
  void join_runs() {
    std::size_t kept = 0;
    for (const auto next : all().subspan(1)) {
      auto& inner = terms_[kept];
      if (next.stride % inner.stride == 0 && next.stride / inner.stride <= inner.last + 1)
        inner.last += next.stride / inner.stride * next.last;
      else
        terms_[++kept] = next;
    }
    size_ = kept + 1;
  }

private:
  std::array<term, 2 * tensor_view::max_rank + 1> terms_;
  std::size_t size_ = 1;
};

/// Searches, from the largest stride down, for a choice from each term that has a given sum.
class sum_search {
public:
  bool finds(term_list terms, std::int64_t target) {
    terms.join_runs();
    const auto all = terms.all();
    for (std::size_t at = 0; at < all.size(); ++at) {
      reach_[at] = (at == 0 ? 0 : reach_[at - 1]) + all[at].stride * all[at].last;
      divisor_[at] = at == 0 ? 0 : std::gcd(divisor_[at - 1], all[at].stride);
    }
    return descend(all, target);
  }

  bool gave_up() const { return steps_ > search_limit; }

private:
  bool descend(std::span<const term> terms, std::int64_t target) {
    const auto top = terms.size() - 1;
    if (target < 0 || target > reach_[top])
      return false;
    if (top == 0)
      return true;
    if (target % divisor_[top] > terms[0].last)
      return false;
    const auto [stride, last] = terms[top];
    for (auto times = std::min(last, target / stride);
         times >= 0 && target - times * stride <= reach_[top - 1] && ++steps_ <= search_limit;
         --times)
      if (descend(terms.first(top), target - times * stride))
        return true;
    return false;
  }

  // Of the terms up to each one: the largest sum, and what divides all strides but the first.
  std::array<std::int64_t, 2 * tensor_view::max_rank + 1> reach_{};
  std::array<std::int64_t, 2 * tensor_view::max_rank + 1> divisor_{};
  std::int64_t steps_ = 0;
};

/// The axes of a tensor that has elements, with strides in units of which an element has `size`.
term_list terms_of(const tensor_view& tensor, std::int64_t size) {
  term_list terms{size - 1};
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis)
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != 0)
      terms.add({std::abs(tensor.strides[axis]) * size, tensor.shape[axis] - 1});
  return terms;
}

/// The bytes of a tensor, or of its first entry along the `dropped` axes with the largest strides.
struct footprint {
  const tensor_view* tensor;
  std::size_t position;
  std::uint64_t first;
  std::uint64_t last;
  std::size_t dropped = 0;

  term_list terms() const {
    auto made = terms_of(*tensor, static_cast<std::int64_t>(size_of(tensor->type)));
    for (std::size_t count = 0; count < dropped; ++count)
      made.take_largest();
    return made;
  }
};

footprint footprint_of(const tensor_view& tensor, std::size_t position) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.type));
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  footprint made{&tensor, position, address, address + size - 1};
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const auto span = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    (span < 0 ? made.first : made.last) += span;
  }
  return made;
}

/// Counting from the start of one and back from the end of the other, the two must meet.
bool meet(const footprint& lower, const footprint& upper) {
  const auto own = lower.terms();
  const auto other = upper.terms();
  term_list both{own.all()[0].last + other.all()[0].last};
  for (const auto* side : {&own, &other})
    for (const auto& each : side->all().subspan(1))
      both.add(each);
  return sum_search{}.finds(both, static_cast<std::int64_t>(upper.last - lower.first));
}

/// Tensors that take turns within one period, as the layers of a pool's pages do, overlap only if
/// they do in the first period. Cuts them down to that, which saves trying every pair.
bool keep_first_period(std::span<footprint> group) {
  const auto period = group[0].terms().all().back().stride;
  const auto fits = [&](const footprint& each) {
    const auto terms = each.terms();
    const auto [stride, last] = terms.all().back();
    return terms.all().size() > 1 && stride == period &&
           each.last - stride * last - group[0].first < static_cast<std::uint64_t>(period);
  };
  if (!std::ranges::all_of(group, fits))
    return false;
  for (auto& each : group) {
    each.last -= period * each.terms().take_largest().last;
    ++each.dropped;
  }
  return true;
}

using found_pair = std::optional<std::pair<std::size_t, std::size_t>>;

found_pair try_pairs(std::span<const footprint> group, const overlap_excuse& excused) {
  for (auto lower = group.begin(); lower != group.end(); ++lower)
    for (auto upper = lower + 1; upper != group.end() && upper->first <= lower->last; ++upper) {
      const auto [one, other] = std::minmax(lower->position, upper->position);
      if (lower->tensor->device == upper->tensor->device && !(excused && excused(one, other)) &&
          meet(*lower, *upper))
        return std::pair{one, other};
    }
  return std::nullopt;
}

/// Splits footprints, which are in the order of their starts, into groups whose ranges touch.
found_pair sweep(std::span<footprint> rest, const overlap_excuse& excused) {
  while (!rest.empty()) {
    std::size_t count = 1;
    for (auto last = rest[0].last; count < rest.size() && rest[count].first <= last; ++count)
      last = std::max(last, rest[count].last);
    if (const auto group = rest.first(count); count > 1)
      if (const auto found =
              keep_first_period(group) ? sweep(group, excused) : try_pairs(group, excused))
        return found;
    rest = rest.subspan(count);
  }
  return std::nullopt;
}

} // namespace

bool overlaps_itself(const tensor_view& tensor) {
  if (tensor.is_contiguous())
    return false;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis)
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0)
      return true;
  // Of two elements at one address, take the axis with the largest stride in which they differ.
  // The steps along it must be undone by steps, either way, along the smaller ones.
  std::optional<sum_search> search;
  for (auto inner = terms_of(tensor, 1); inner.all().size() > 1;) {
    const auto [stride, last] = inner.take_largest();
    const auto reach = inner.reach();
    if (stride > reach)
      continue;
    term_list steps{0};
    steps.add({stride, last - 1});
    for (const auto& each : inner.all().subspan(1))
      steps.add({each.stride, 2 * each.last});
    if (!search)
      search.emplace();
    if (search->finds(steps, reach - stride) || search->gave_up())
      return true;
  }
  return false;
}

bool is_same_view(const tensor_view& first, const tensor_view& second) {
  if (first.data != second.data || first.type != second.type || first.shape != second.shape ||
      first.device != second.device)
    return false;
  for (std::size_t axis = 0; axis < first.shape.size(); ++axis)
    if (first.shape[axis] > 1 && first.strides[axis] != second.strides[axis])
      return false;
  return true;
}

found_pair find_overlap(std::span<const tensor_view* const> tensors,
                        const overlap_excuse& excused) {
  std::vector<footprint> all;
  all.reserve(tensors.size());
  for (std::size_t at = 0; at < tensors.size(); ++at)
    if (tensors[at]->data != nullptr && tensors[at]->elements() != 0)
      all.push_back(footprint_of(*tensors[at], at));
  std::ranges::sort(all, {}, &footprint::first);
  return sweep(all, excused);
}

bool overlap(const tensor_view& first, const tensor_view& second) {
  return find_overlap(std::array{&first, &second}).has_value();
}

status check_apart(std::span<const tensor_view> destinations,
                   std::span<const tensor_view> sources) {
  const auto written = destinations.size();
  if (written + sources.size() < 2)
    return {};
  std::vector<const tensor_view*> all;
  for (const auto side : {destinations, sources})
    for (const auto& each : side)
      all.push_back(&each);
  const auto found = find_overlap(all, [&](std::size_t one, std::size_t other) {
    return one >= written || (other == written + one && is_same_view(*all[one], *all[other]));
  });
  if (!found)
    return {};
  const auto [one, other] = *found;
  return fail(errc::invalid_argument,
              "destination {} overlaps {} {}; give each destination memory of its own", one,
              other < written ? "destination" : "source",
              other < written ? other : other - written);
}

} // namespace towpath
