#pragma once

#include <towpath/core/units.hpp>

namespace towpath::kv {

/// For a model's name and revision, and for a salt.
inline constexpr std::size_t max_name_bytes = 1024;
inline constexpr std::size_t max_layers = 4096;
inline constexpr std::size_t max_groups = 256;
inline constexpr std::uint64_t max_block_bytes = 64 * gib;

/// A cell is one head of all the layers of one shape: the least that a part can hold.
inline constexpr std::size_t max_cells = 4096;

inline constexpr std::size_t max_blocks_per_call = std::size_t{1} << 18U;
inline constexpr std::size_t max_cells_per_call = std::size_t{1} << 22U;
inline constexpr std::size_t max_operations_per_client = 4096;

/// Work that grows with a whole index is done in slices of about this many blocks, with a pause
/// after each in which calls are served.
inline constexpr std::size_t blocks_per_slice = 1024;
inline constexpr duration slice_pause = std::chrono::microseconds{500};

} // namespace towpath::kv
