#pragma once

#include <towpath/kv/client/node_operation.hpp>

// The copies between an operation's tensors and the blocks that it was granted.
namespace towpath::kv {

/// Checks the tensors of a load or a store against the model, and chooses how to copy them. An
/// engine passes the same ones again and again, so the last that were checked are remembered.
class tensor_binder {
public:
  status bind(node_operation& work, const block_geometry& geometry);

private:
  struct checked_tensors {
    std::uint32_t group = 0;
    /// Holding them keeps the address of their views from going to others.
    kv_tensors tensors;
    block_geometry::binding binding;
  };

  checked_tensors loaded_;
  checked_tensors stored_;
};

/// The copy of all blocks of `work.granted`.
std::shared_ptr<transfer_request> make_transfer(const node_operation& work);

/// The positions of the loaded blocks whose checksums are not those that the node gave.
std::vector<std::uint32_t> damaged_blocks(const node_operation& work,
                                          const transfer_report& report);

} // namespace towpath::kv
