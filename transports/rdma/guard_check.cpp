#include <towpath/transports/rdma/guard_check.hpp>

#include <towpath/core/fail.hpp>

#include <algorithm>
#include <numeric>

namespace towpath::rdma {
namespace {

constexpr std::size_t guard_bytes = sizeof(std::uint64_t);

// A request of its own costs a card more than this many guards that nobody wants.
constexpr std::uint32_t max_gap = 64;

} // namespace

guard_check::guard_check(connection& link, const region& buffer, const remote_arena& peer,
                         const location_list& remote)
    : buffer_(buffer), remote_(remote), reads_(link) {
  const auto guard_of = [&remote](std::size_t index) { return remote.locations[index].guard; };
  std::vector<std::size_t> sorted(remote.locations.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::ranges::sort(sorted, {}, guard_of);
  const auto capacity = buffer.memory.size() / guard_bytes;
  auto used = capacity;
  for (auto next = sorted.begin(); next != sorted.end();) {
    if (used == capacity) {
      rounds_.push_back({{.local = &buffer, .remote = &peer.guards}});
      used = 0;
    }
    auto& [order, places] = rounds_.back();
    const auto first = guard_of(*next);
    auto last = first;
    for (; next != sorted.end() && guard_of(*next) - last <= max_gap &&
           used + guard_of(*next) - first < capacity;
         ++next) {
      last = guard_of(*next);
      places.emplace_back(*next, used + last - first);
    }
    const std::size_t count = last - first + 1;
    order.add(&buffer.memory[used * guard_bytes], first * guard_bytes, count * guard_bytes);
    used += count;
  }
}

void guard_check::start() {
  reads_.push(rounds_.empty() ? move_order{} : rounds_[0].order);
}

result<std::size_t> guard_check::finish(const gpu::stop_check& stopped) {
  TOWPATH_CHECK(reads_.pop(stopped));
  auto current = remote_.locations.size();
  for (const auto& each : rounds_) {
    if (&each != rounds_.data()) {
      reads_.push(each.order);
      TOWPATH_CHECK(reads_.pop(stopped));
    }
    for (const auto& [index, place] : each.places) {
      std::uint64_t generation = 0;
      std::memcpy(&generation, &buffer_.memory[place * guard_bytes], guard_bytes);
      if (generation != remote_.locations[index].generation)
        current = std::min(current, index);
    }
  }
  return current;
}

} // namespace towpath::rdma
