#pragma once

#include <towpath/kv/kv_keys.hpp>
#include <towpath/messages/miss_reason.hpp>

namespace towpath::kv {

/// A tier has got this block, or has lost it for this reason.
struct key_change {
  block_key key;
  miss_reason why{};
};

} // namespace towpath::kv
