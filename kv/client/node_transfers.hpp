#pragma once

#include <towpath/kv/client/node_operation.hpp>

// The copies between an operation's tensors and the blocks that it was granted.
namespace towpath::kv {

/// Checks the tensors of a load or a store against the model, and chooses how to copy them.
status bind_tensors(node_operation& work, const block_geometry& geometry);

/// The copy of all blocks of `work.granted`.
std::shared_ptr<transfer_request> make_transfer(const node_operation& work);

/// The positions of the loaded blocks whose checksums are not those that the node gave.
std::vector<std::uint32_t> damaged_blocks(const node_operation& work,
                                          const transfer_report& report);

} // namespace towpath::kv
