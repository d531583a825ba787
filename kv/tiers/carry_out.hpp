#pragma once

#include <towpath/kv/tiers/storage_order.hpp>
#include <towpath/transports/arena.hpp>

namespace towpath::kv {

/// Carries out all of `order` but its erasures. The checksums are computed and verified here, so
/// that no medium has to be trusted with them.
storage_report carry_out(medium& store, const storage_order& order, const arena& memory);

/// The bytes of each of `order`'s blocks, with no padding.
std::vector<std::vector<iovec>> pieces_of(const storage_order& order, const arena& memory);

} // namespace towpath::kv
