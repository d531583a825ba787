#pragma once

#include <towpath/kv/protocol.hpp>

namespace towpath::kv {

/// The outcome of `watch` and of `find_places`, which fills only the states. An engine's adapter
/// turns these into events for a router.
struct node_places : watch_reply {
  incarnation node{};
};

} // namespace towpath::kv
