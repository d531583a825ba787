#pragma once

#include <towpath/kv/client/node_operation.hpp>

// The requests that an operation sends, and the checks on their replies. `geometry` is that of the
// group that the operation's keys are for.
namespace towpath::kv {

block_space space_of(const kv_keys& keys, const block_geometry& geometry);

/// The operation's request for the keys that are left. `verb` is neither `commit` nor a notice.
request make_request(wire_verb verb, const node_operation& work, const block_geometry& geometry,
                     time_point now);

/// Refuses a reply whose counts and positions do not fit the operation's last request. What passes
/// is safe to index with.
status check_reply(const reply& answer, const node_operation& work, const block_geometry& geometry);

} // namespace towpath::kv
