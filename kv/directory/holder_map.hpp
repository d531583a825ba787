#pragma once

#include <towpath/kv/protocol.hpp>

namespace towpath::kv {

/// Few runs that together hold the keys from `first` on, as far as any do. Holder zero, the
/// client's own node, gets every stretch that it has.
std::vector<holder_run> cover(std::span<const holder_run> runs, std::uint32_t first);

/// For each of `count` keys, whether any run has it.
std::vector<bool> held_flags(std::span<const holder_run> runs, std::size_t count);

} // namespace towpath::kv
