#include <towpath/kv/block_geometry.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

#include <algorithm>
#include <array>
#include <numeric>

namespace towpath::kv {
namespace {

struct tensor_tiles {
  tile_group group;
  std::int64_t pages;
};

/// Views a dense or paged tensor as pages of `heads` tiles.
result<tensor_tiles> tiles_of(const tensor_view& tensor, const kv_model& model, std::uint32_t heads,
                              std::uint32_t size, copy_direction direction) {
  if (tensor.shape.empty())
    return fail(errc::invalid_argument, "they are missing");
  if (direction == copy_direction::unpack)
    TOWPATH_CHECK(tensor.validate_writable());
  if (tensor.type != model.type)
    return fail(errc::invalid_argument, "the dtype is {}, but the model's is {}",
                to_string(tensor.type), to_string(model.type));
  const bool paged = tensor.shape.size() == 4;
  const auto shape = std::span{tensor.shape}.last(3);
  if (shape[0] != heads || shape[2] != size || (paged && shape[1] != model.block_tokens))
    return fail(errc::invalid_argument, "the shape is {}, but the model needs {}",
                format_shape(tensor.shape),
                paged ? fmt::format("[pages, {}, {}, {}] as [pages, heads, tokens, size]", heads,
                                    model.block_tokens, size)
                      : fmt::format("[{}, tokens, {}]", heads, size));
  const auto element = static_cast<std::int64_t>(size_of(tensor.type));
  const auto strides = std::span{tensor.strides}.last(3);
  const auto pages = paged ? tensor.shape[0] : shape[1] / model.block_tokens;
  const auto page_stride = pages == 0 ? 0
                           : paged    ? tensor.strides[0]
                                      : strides[1] * model.block_tokens;
  return tensor_tiles{{.data = static_cast<std::byte*>(tensor.data),
                       .page_stride = page_stride * element,
                       .tiles = heads,
                       .tile_stride = strides[0] * element,
                       .rows = model.block_tokens,
                       .row_stride = strides[1] * element,
                       .columns = size,
                       .column_stride = strides[2] * element,
                       .element_bytes = static_cast<std::uint32_t>(element)},
                      pages};
}

result<std::vector<std::int64_t>> choose_pages(const kv_tensors& tensors, std::size_t blocks,
                                               std::int64_t available, copy_direction direction) {
  const auto room = tensors.pages() ? tensors.pages()->size() : static_cast<std::size_t>(available);
  if (room < blocks)
    return fail(errc::invalid_argument, "the request has {} blocks, but the tensors hold only {}",
                blocks, room);
  std::vector<std::int64_t> pages(blocks);
  if (!tensors.pages()) {
    std::iota(pages.begin(), pages.end(), 0);
    return pages;
  }
  std::copy_n(tensors.pages()->begin(), blocks, pages.begin());
  for (const auto page : pages)
    if (page < 0 || page >= available)
      return fail(errc::invalid_argument, "there is no page {}; the tensors have {}", page,
                  available);
  if (direction == copy_direction::unpack) {
    auto sorted = pages;
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
      return fail(errc::invalid_argument, "two blocks cannot be loaded into page {}", *twice);
  }
  return pages;
}

} // namespace

result<block_geometry> block_geometry::create(kv_model model, kv_rank rank) {
  TOWPATH_CHECK(model.validate());
  if (rank.rank >= rank.world_size)
    return fail(errc::invalid_argument, "rank {} is not in a world of {}", rank.rank,
                rank.world_size);
  block_geometry made;
  made.block_bytes_ = model.block_bytes();
  made.model_ = std::move(model);
  made.rank_ = rank;
  const auto& layers = made.model_.layers;
  made.loaded_.layers.resize(layers.size());
  made.stored_.layers.resize(layers.size());
  for (std::size_t index = 0; index < layers.size(); ++index)
    if (made.loaded_.layers[index].heads == 0)
      TOWPATH_CHECK(made.add_group(layers[index], rank));
  return made;
}

status block_geometry::add_group(const layer_shape& shape, kv_rank rank) {
  if (shape.kv_heads % rank.world_size != 0 && rank.world_size % shape.kv_heads != 0)
    return fail(errc::invalid_argument, "{} KV heads cannot be shared evenly by {} ranks",
                shape.kv_heads, rank.world_size);
  if (shape.kv_heads > max_cells - cells_)
    return fail(errc::invalid_argument, "the model's layer groups have more than {} heads in all",
                max_cells);
  const auto replicas = std::max(rank.world_size / shape.kv_heads, 1U);
  const auto heads = std::max(shape.kv_heads / rank.world_size, 1U);
  const auto first_head = rank.rank / replicas * heads;
  const auto extend = [&](share& into, bool moved) {
    layer_share each{first_head, heads};
    if (moved) {
      each.first_checksum = static_cast<std::uint32_t>(into.cells.size());
      for (std::uint32_t head = 0; head < heads; ++head)
        into.cells.push_back(cells_ + first_head + head);
    }
    for (std::size_t index = 0; index < model_.layers.size(); ++index)
      if (model_.layers[index] == shape)
        into.layers[index] = each;
  };
  extend(loaded_, true);
  extend(stored_, rank.rank % replicas == 0);
  cells_ += shape.kv_heads;
  return {};
}

result<block_geometry::binding> block_geometry::bind(const kv_tensors& tensors, std::size_t blocks,
                                                     copy_direction direction) const {
  const auto layers = tensors.layers();
  if (layers.size() != model_.layers.size())
    return fail(errc::invalid_argument, "{} layers were given, but the model has {}", layers.size(),
                model_.layers.size());
  const auto& mine = direction == copy_direction::pack ? stored_ : loaded_;
  auto layout = std::make_shared<packed_layout>(packed_layout{
      .record_bytes = block_bytes_, .checksums = static_cast<std::uint32_t>(mine.cells.size())});
  layout->groups.reserve(2 * layers.size());
  std::optional<device_id> device;
  auto available = INT64_MAX;
  std::uint64_t offset = 0;
  std::vector<std::uint32_t> layer_ends(layers.size());
  for (std::size_t half = 0; half < 2 * layers.size(); ++half) {
    const auto index = half / 2;
    const bool keys = half % 2 == 0;
    const auto& shape = model_.layers[index];
    const auto& tensor = keys ? layers[index].keys : layers[index].values;
    const auto size = keys ? shape.key_size : shape.value_size;
    if (size == 0 && (tensor.shape.empty() || tensor.elements() == 0))
      continue;
    const auto& held = mine.layers[index];
    auto tiles = tiles_of(tensor, model_, held.heads, size, direction);
    if (!tiles)
      return about(fmt::format("{} of layer {}", keys ? "keys" : "values", index), tiles.error());
    auto& group = tiles->group;
    group.packed_offset = offset + held.first_head * group.tile_bytes();
    offset += shape.kv_heads * group.tile_bytes();
    available = std::min(available, tiles->pages);
    if (tensor.device != device.value_or(tensor.device))
      return fail(errc::invalid_argument,
                  "the tensors of layer {} are on another device than the rest", index);
    device = tensor.device;
    if (held.first_checksum) {
      group.first_checksum = *held.first_checksum;
      layout->groups.push_back(group);
    }
    layer_ends[index] = static_cast<std::uint32_t>(layout->groups.size());
  }
  TOWPATH_TRY(pages, choose_pages(tensors, blocks, available, direction));
  return binding{std::move(layout), std::move(pages), std::move(layer_ends)};
}

} // namespace towpath::kv
