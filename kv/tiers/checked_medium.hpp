#pragma once

#include <towpath/kv/medium.hpp>

namespace towpath::kv {

/// Wraps a medium so that the node can rely on it: it has a name and usable traits, throws nothing,
/// lists only blocks that could exist, and claims no more room than the tier's size.
result<std::shared_ptr<medium>> make_checked(std::shared_ptr<medium> inner,
                                             const tier_settings& tier);

} // namespace towpath::kv
