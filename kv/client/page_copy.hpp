#pragma once

#include <towpath/kv/client/block_geometry.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/messages/transfer.hpp>

namespace towpath::kv {

/// Checks a call with the verb `copy`, and makes the transfer that carries it out, layer by layer.
result<std::shared_ptr<transfer_request>> plan_page_copy(const block_geometry& geometry,
                                                         const kv_call& call);

} // namespace towpath::kv
