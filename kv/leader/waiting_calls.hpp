#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/kv/limits.hpp>

#include <optional>

namespace towpath::kv {

/// Names one request of one client. The lease that a request gets has the same number.
struct call_id {
  channel_id client{};
  std::uint64_t number = 0;

  bool operator==(const call_id&) const = default;
};

/// One call of a client, or all of them.
struct call_filter {
  channel_id client{};
  std::optional<std::uint64_t> number;

  bool matches(call_id call) const {
    return call.client == client && call.number == number.value_or(call.number);
  }
};

/// For each of the leader's queues.
inline constexpr std::size_t max_waiting_calls = 1024;
inline constexpr std::size_t max_waiting_keys = 2 * max_blocks_per_call;

/// Whether a queue of the leader can take one more call with this many keys.
template <class Queue>
bool has_room_for(const Queue& waiting, std::size_t keys) {
  for (const auto& each : waiting)
    keys += each.wanted.keys.size();
  return waiting.size() < max_waiting_calls && keys <= max_waiting_keys;
}

} // namespace towpath::kv
