#include <towpath/kv/client/block_geometry.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/client/page_overlap.hpp>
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
result<tensor_tiles> tiles_of(const tensor_view& tensor, dtype type, std::uint32_t heads,
                              std::uint32_t tokens, std::uint32_t size, copy_direction direction) {
  if (tensor.shape.empty())
    return fail(errc::invalid_argument, "they are missing");
  if (direction == copy_direction::unpack)
    TOWPATH_CHECK(tensor.validate_writable());
  if (tensor.type != type)
    return fail(errc::invalid_argument, "the dtype is {}, but the model's is {}",
                to_string(tensor.type), to_string(type));
  const bool paged = tensor.shape.size() == 4;
  const auto shape = std::span{tensor.shape}.last(3);
  if (shape[0] != heads || shape[2] != size || (paged && shape[1] != tokens))
    return fail(errc::invalid_argument, "the shape is {}, but the model needs {}",
                format_shape(tensor.shape),
                paged ? fmt::format("[pages, {}, {}, {}] as [pages, heads, tokens, size]", heads,
                                    tokens, size)
                      : fmt::format("[{}, tokens, {}]", heads, size));
  const auto element = static_cast<std::int64_t>(size_of(tensor.type));
  const auto strides = std::span{tensor.strides}.last(3);
  const auto pages = paged ? tensor.shape[0] : shape[1] / tokens;
  const auto page_stride = pages == 0 ? 0 : paged ? tensor.strides[0] : strides[1] * tokens;
  return tensor_tiles{{.data = static_cast<std::byte*>(tensor.data),
                       .page_stride = page_stride * element,
                       .tiles = heads,
                       .tile_stride = strides[0] * element,
                       .rows = tokens,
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

result<block_geometry> block_geometry::create(kv_model model, kv_rank rank, std::uint32_t stage) {
  TOWPATH_CHECK(model.validate());
  if (rank.rank >= rank.world_size)
    return fail(errc::invalid_argument, "rank {} is not in a world of {}", rank.rank,
                rank.world_size);
  if (std::ranges::count(model.layers, stage, &layer_shape::stage) == 0)
    return fail(errc::invalid_argument, "the model has no layer in stage {}", stage);
  block_geometry empty;
  empty.model_ = std::make_shared<kv_model>(std::move(model));
  empty.rank_ = rank;
  empty.stage_ = stage;
  auto made = empty;
  TOWPATH_CHECK(made.lay_out(0));
  for (const auto& layer : made.model_->layers) {
    if (made.of_group(layer.group_number()) != nullptr)
      continue;
    auto other = std::make_shared<block_geometry>(empty);
    TOWPATH_CHECK(other->lay_out(layer.group_number()));
    made.other_groups_.emplace(layer.group_number(), std::move(other));
  }
  return made;
}

const block_geometry* block_geometry::of_group(std::uint32_t group) const {
  const auto found = other_groups_.find(group);
  return group == 0 ? this : found == other_groups_.end() ? nullptr : found->second.get();
}

status block_geometry::lay_out(std::uint32_t group) {
  block_bytes_ = model_->block_bytes(group);
  for (const auto& layer : model_->layers) {
    if (layer.group_number() != group)
      continue;
    layers_.push_back(layer);
    if (layer.stage == stage_)
      own_layers_.push_back(layer);
  }
  loaded_.layers.resize(layers_.size());
  stored_.layers.resize(layers_.size());
  for (std::size_t index = 0; index < layers_.size(); ++index)
    if (loaded_.layers[index].heads == 0)
      TOWPATH_CHECK(add_cells(layers_[index]));
  return {};
}

status block_geometry::add_cells(const layer_shape& shape) {
  const bool is_own = shape.stage == stage_;
  const auto ranks = rank_.world_size;
  if (is_own && shape.kv_heads % ranks != 0 && ranks % shape.kv_heads != 0)
    return fail(errc::invalid_argument, "{} KV heads cannot be shared evenly by {} ranks",
                shape.kv_heads, ranks);
  if (shape.kv_heads > max_cells - cells_)
    return fail(errc::invalid_argument, "the model's layer groups have more than {} heads in all",
                max_cells);
  const auto replicas = std::max(ranks / shape.kv_heads, 1U);
  const auto heads = std::max(shape.kv_heads / ranks, 1U);
  const auto first_head = rank_.rank / replicas * heads;
  const auto extend = [&](share& into, bool moved) {
    layer_share each{first_head, heads};
    if (moved) {
      each.first_checksum = static_cast<std::uint32_t>(into.cells.size());
      for (std::uint32_t head = 0; head < heads; ++head)
        into.cells.push_back(cells_ + first_head + head);
    }
    for (std::size_t index = 0; index < layers_.size(); ++index)
      if (layers_[index] == shape)
        into.layers[index] = each;
  };
  extend(loaded_, is_own);
  extend(stored_, is_own && rank_.rank % replicas == 0);
  cells_ += shape.kv_heads;
  return {};
}

result<block_geometry::binding> block_geometry::bind(const kv_tensors& tensors, std::size_t blocks,
                                                     copy_direction direction) const {
  const auto layers = tensors.layers();
  if (layers.size() != own_layers_.size())
    return fail(errc::invalid_argument, "{} layers were given, but the model has {}", layers.size(),
                own_layers_.size());
  const auto& mine = direction == copy_direction::pack ? stored_ : loaded_;
  auto layout = std::make_shared<packed_layout>(packed_layout{
      .record_bytes = block_bytes_, .checksums = static_cast<std::uint32_t>(mine.cells.size())});
  layout->groups.reserve(2 * layers.size());
  std::optional<device_id> device;
  auto available = INT64_MAX;
  std::uint64_t offset = 0;
  std::vector<std::uint32_t> layer_ends(layers.size());
  for (std::size_t half = 0, own_halves = 0; half < 2 * layers_.size(); ++half) {
    const bool keys = half % 2 == 0;
    const auto& shape = layers_[half / 2];
    const auto size = keys ? shape.key_size : shape.value_size;
    const auto tokens = shape.kind == layer_kind::state_space ? 1 : model_->block_tokens;
    const auto start = offset;
    offset += std::uint64_t{shape.kv_heads} * tokens * size * size_of(model_->type);
    if (shape.stage != stage_)
      continue;
    const auto index = own_halves++ / 2;
    const auto& tensor = keys ? layers[index].keys : layers[index].values;
    if (size == 0 && (tensor.shape.empty() || tensor.elements() == 0))
      continue;
    const auto& held = mine.layers[half / 2];
    auto tiles = tiles_of(tensor, model_->type, held.heads, tokens, size, direction);
    if (!tiles)
      return about(fmt::format("{} of layer {}", keys ? "keys" : "values", index), tiles.error());
    auto& group = tiles->group;
    group.packed_offset = start + held.first_head * group.tile_bytes();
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
  const bool any_pages_will_do = direction == copy_direction::pack || check_layers_apart(tensors);
  if (!any_pages_will_do && blocks != 0)
    TOWPATH_CHECK(check_layers_apart(tensors, pages));
  return binding{std::move(layout), std::move(pages), std::move(layer_ends),
                 any_pages_will_do ? std::optional{available} : std::nullopt};
}

result<block_geometry::binding> block_geometry::binding::at(const kv_tensors& tensors,
                                                            std::size_t blocks,
                                                            copy_direction direction) const {
  TOWPATH_TRY(chosen, choose_pages(tensors, blocks, checked_pages.value_or(0), direction));
  return binding{layout, std::move(chosen), layer_ends, checked_pages};
}

} // namespace towpath::kv
