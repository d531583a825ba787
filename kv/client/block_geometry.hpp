#pragma once

#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/kv/kv_model.hpp>
#include <towpath/kv/kv_tensors.hpp>

#include <map>

namespace towpath::kv {

/// How a model's block is packed, and which part of it one rank moves.
///
/// A block is [layer][keys, values][head][token][size], whatever the engine's layout. Each head of
/// the layers of one shape and stage is a cell with a checksum of its own, so a part that was
/// stored under one tensor-parallel size can be verified under any other.
class block_geometry {
public:
  /// That of group 0, which leads to the others.
  static result<block_geometry> create(kv_model model, kv_rank rank, std::uint32_t stage = 0);

  /// Null if the group has no layers. The first group exists even so.
  const block_geometry* of_group(std::uint32_t group) const;

  const kv_model& model() const { return *model_; }

  /// The layers of this group that the rank has, for which it gives tensors.
  const std::vector<layer_shape>& own_layers() const { return own_layers_; }

  kv_rank rank() const { return rank_; }
  std::uint32_t stage() const { return stage_; }
  std::uint64_t block_bytes() const { return block_bytes_; }
  std::uint32_t cells() const { return cells_; }

  /// The cells that this rank moves, in rising order. Of the ranks that have the same head, only
  /// the first stores it.
  const std::vector<std::uint32_t>& part(copy_direction direction) const {
    return direction == copy_direction::pack ? stored_.cells : loaded_.cells;
  }

  /// A request's place in the caller's tensors.
  struct binding {
    std::shared_ptr<const packed_layout> layout;
    std::vector<std::int64_t> pages;
    /// How many of the layout's groups belong to each layer and those before it.
    std::vector<std::uint32_t> layer_ends;
    /// If the tensors' checks hold for any choice of pages, how many they have.
    std::optional<std::int64_t> checked_pages;

    /// For other pages of the same tensors. It needs `checked_pages`.
    result<binding> at(const kv_tensors& tensors, std::size_t blocks,
                       copy_direction direction) const;
  };

  /// Checks that `tensors` have the model's shape and room for `blocks`.
  result<binding> bind(const kv_tensors& tensors, std::size_t blocks,
                       copy_direction direction) const;

private:
  struct layer_share {
    std::uint32_t first_head = 0;
    std::uint32_t heads = 0;
    /// The position of the first head's cell in the part, if the part has this layer.
    std::optional<std::uint32_t> first_checksum;
  };

  struct share {
    std::vector<layer_share> layers;
    std::vector<std::uint32_t> cells;
  };

  status lay_out(std::uint32_t group);
  status add_cells(const layer_shape& shape);

  std::shared_ptr<const kv_model> model_;
  std::vector<layer_shape> layers_;
  std::vector<layer_shape> own_layers_;
  std::map<std::uint32_t, std::shared_ptr<const block_geometry>> other_groups_;
  kv_rank rank_;
  std::uint32_t stage_ = 0;
  std::uint64_t block_bytes_ = 0;
  std::uint32_t cells_ = 0;
  share loaded_;
  share stored_;
};

} // namespace towpath::kv
