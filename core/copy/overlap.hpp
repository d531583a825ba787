#pragma once

#include <towpath/core/tensor_view.hpp>

#include <functional>
#include <optional>
#include <utility>

// Whether elements of valid tensors share memory. In general that is a subset-sum problem, so the
// search has a limit, which only strides that were set by hand come near.
namespace towpath {

/// Also true if the search gives up. Slicing, stepping and permuting never need a search.
bool overlaps_itself(const tensor_view& tensor);

/// Whether both have the same dtype and shape, and each element at the same address.
bool is_same_view(const tensor_view& first, const tensor_view& second);

/// Says of two positions in a list, the lower first, that their tensors may share memory.
using overlap_excuse = std::function<bool(std::size_t, std::size_t)>;

/// The positions of two tensors that are known to share a byte, the lower first.
std::optional<std::pair<std::size_t, std::size_t>>
find_overlap(std::span<const tensor_view* const> tensors, const overlap_excuse& excused = {});

bool overlap(const tensor_view& first, const tensor_view& second);

/// Refuses destinations that share memory with each other or with a source. One that is the very
/// source at its own position passes, since that copy changes nothing.
status check_apart(std::span<const tensor_view> destinations,
                   std::span<const tensor_view> sources = {});

} // namespace towpath
