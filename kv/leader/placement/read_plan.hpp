#pragma once

#include <towpath/kv/leader/placement/block_read.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

/// The transfers that carry out a read, in the order of its blocks. Blocks that lie in one piece of
/// `memory` share a transfer.
result<std::vector<std::shared_ptr<transfer_request>>> plan_read(const block_read& order,
                                                                 const arena& memory);

} // namespace towpath::kv
