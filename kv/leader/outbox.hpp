#pragma once

#include <towpath/kv/leader/waiting_calls.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/kv/tiers/storage_order.hpp>
#include <towpath/messages/tier_order.hpp>

namespace towpath::kv {

/// A reply to send. With an order, the memory tier carries that out first and supplies the
/// locations.
struct outgoing {
  channel_id client{};
  std::uint64_t call = 0;
  result<reply> content;
  std::optional<tier_order> order;
  /// If set, the locations go with this to slow tier `tier` instead, as its order `call`.
  std::optional<storage_order> storage;
  std::size_t tier = 0;
  /// If set, the locations go back to the leader instead, for its handover `call`. Zero is none.
  bool is_for_leader = false;

  void set_locations(location_list locations) {
    if (storage)
      storage->memory = std::move(locations);
    else if (auto* pinned = std::get_if<pin_reply>(&*content))
      pinned->locations = std::move(locations);
    else
      std::get<allocate_reply>(*content).locations = std::move(locations);
  }
};

/// What the parts of the leader have to send, in order.
class outbox {
public:
  void add(outgoing next) { waiting_.push_back(std::move(next)); }

  void answer(call_id call, result<reply> content) {
    waiting_.push_back({call.client, call.number, std::move(content)});
  }

  /// Asks for the locations of a handover's blocks. Returns the number that they will come under.
  std::uint64_t locate(tier_order order) {
    waiting_.push_back(
        {.call = ++last_handover_, .order = std::move(order), .is_for_leader = true});
    return last_handover_;
  }

  std::vector<outgoing> take() { return std::exchange(waiting_, {}); }

private:
  std::vector<outgoing> waiting_;
  std::uint64_t last_handover_ = 0;
};

} // namespace towpath::kv
