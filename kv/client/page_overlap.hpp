#pragma once

#include <towpath/kv/kv_tensors.hpp>

namespace towpath::kv {

/// Refuses keys and values that share memory, so that loading one would spoil another. Paged layers
/// may be the very same tensor, as in models whose layers share their KV. Of paged tensors only
/// `pages` count, or all if there are none.
status check_layers_apart(const kv_tensors& tensors, std::span<const std::int64_t> pages = {});

/// Refuses a copy between paged tensors that would write to a page which it also reads.
status check_pages_apart(const kv_tensors& from, std::span<const std::int64_t> from_pages,
                         const kv_tensors& to, std::span<const std::int64_t> to_pages);

} // namespace towpath::kv
