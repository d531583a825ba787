#include <towpath/kv/kv_pools.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/client/block_geometry.hpp>
#include <towpath/kv/client/page_overlap.hpp>
#include <towpath/kv/key_contents.hpp>

namespace towpath {
namespace {

/// Gives heads an axis of their own in a tensor that ends in [tokens, heads * size].
tensor_view with_head_axis(tensor_view tensor, paged_layout layout, std::int64_t size) {
  const std::size_t flat_rank =
      layout == paged_layout::fully_contiguous ? 5
      : layout == paged_layout::kv_page_token_head || layout == paged_layout::page_kv_token_head
          ? 4
          : 0;
  if (flat_rank == 0 || tensor.shape.size() != flat_rank || tensor.shape.back() % size != 0)
    return tensor;
  tensor.shape.back() /= size;
  tensor.shape.push_back(size);
  tensor.strides.push_back(tensor.strides.back());
  tensor.strides[flat_rank - 1] *= size;
  return tensor;
}

result<kv_tensors> view_as(const kv_pool& pool, paged_layout layout,
                           const kv::block_geometry& geometry) {
  const auto& layers = geometry.own_layers();
  std::vector<tensor_view> views;
  for (const auto& tensor : pool.tensors) {
    TOWPATH_CHECK(tensor.validate());
    const auto& layer = layers[std::min(views.size(), layers.size() - 1)];
    views.push_back(with_head_axis(tensor, layout, layer.key_size));
  }
  TOWPATH_TRY(tensors, kv_tensors::paged(views, layout));
  TOWPATH_CHECK(geometry.bind(tensors, 0, copy_direction::unpack));
  for (const auto& layer : tensors.layers())
    if (layer.keys.shape[0] != pool.blocks)
      return fail(errc::invalid_argument, "the tensors have {} blocks in the layout {}, not {}",
                  layer.keys.shape[0], to_string(layout), pool.blocks);
  return tensors;
}

result<kv_tensors> view_of(const kv_pool& pool, const kv::block_geometry& geometry) {
  if (pool.tensors.empty())
    return fail(errc::invalid_argument, "it has no tensors");
  if (pool.layout)
    return view_as(pool, *pool.layout, geometry);
  std::vector<std::string> names;
  kv_tensors only;
  for (const auto layout : all_paged_layouts)
    if (auto tensors = view_as(pool, layout, geometry)) {
      names.emplace_back(to_string(layout));
      only = std::move(*tensors);
    }
  if (names.size() == 1)
    return only;
  const auto& first = pool.tensors[0];
  if (names.empty())
    return fail(
        errc::invalid_argument,
        "no layout makes {} blocks of this model of {} tensors of {} {}; declare one to see "
        "what differs",
        pool.blocks, pool.tensors.size(), to_string(first.type), format_shape(first.shape));
  return fail(errc::invalid_argument, "the shape {} is ambiguous; declare the layout: {}",
              format_shape(first.shape), join(names, " or "));
}

status check_tier(const std::string& tier, const char* operation, const kv_tensors* pool) {
  backend_call call{"tier", operation};
  if (pool != nullptr)
    call.tensors["tensor"].device = pool->layers()[0].keys.device;
  const auto& registry = backend_registry::global();
  auto checked = registry.validate(tier.empty() ? "memory" : tier, call);
  // Only the node knows the tiers of its plugins. Their blocks pass through memory.
  if (!checked && checked.error().code == errc::not_found)
    return registry.validate("memory", call);
  return checked;
}

status check_ids(std::string_view field, std::size_t given, bool is_pool, std::size_t blocks) {
  if (!is_pool && given != 0)
    return fail(errc::invalid_argument, "{} are for a pool; a node's tiers take keys", field);
  if (is_pool && given < blocks)
    return fail(errc::invalid_argument, "the transfer has {} blocks, but only {} {}", blocks, given,
                field);
  return {};
}

} // namespace

result<kv_pools> kv_pools::create(const kv_model& model, kv_rank rank, std::vector<kv_pool> pools,
                                  std::uint32_t stage) {
  TOWPATH_TRY(geometry, kv::block_geometry::create(model, rank, stage));
  kv_pools made;
  made.layers_ = geometry.own_layers().size();
  TOWPATH_TRY(no_keys, kv_keys::from_tokens(model, {}));
  for (auto& pool : pools) {
    if (pool.name.empty() || made.pools_.contains(pool.name) ||
        backend_registry::global().constraints("tier", pool.name, "load"))
      return fail(errc::invalid_argument,
                  "a pool needs a name that no other pool or tier has, not {}", quote(pool.name));
    const auto* group = geometry.of_group(pool.group);
    if (group == nullptr || group->own_layers().empty())
      return fail(errc::invalid_argument,
                  "pool {} is for group {}, of which this rank has no layer", quote(pool.name),
                  pool.group);
    auto tensors = view_of(pool, *group);
    if (!tensors)
      return about("pool " + quote(pool.name), tensors.error());
    if (const auto apart = kv::check_layers_apart(*tensors); !apart)
      return about("pool " + quote(pool.name), apart.error());
    made.pools_[pool.name] = {std::move(*tensors), std::move(pool.owner),
                              pool.group == 0 ? no_keys : *no_keys.of_group(pool.group, 0, 0)};
  }
  return made;
}

std::size_t kv_pools::layers(const kv_transfer_order& order) const {
  const auto found = pools_.find(pools_.contains(order.to) ? order.to : order.from);
  return found == pools_.end() ? layers_ : found->second.tensors.layers().size();
}

result<kv_call> kv_pools::call_for(const kv_transfer_order& order) const {
  const auto find = [this](const std::string& name) {
    const auto found = pools_.find(name);
    return found == pools_.end() ? nullptr : &found->second.tensors;
  };
  const auto* from = find(order.from);
  const auto* to = find(order.to);
  if (from == nullptr)
    TOWPATH_CHECK(check_tier(order.from, "load", to));
  if (to == nullptr)
    TOWPATH_CHECK(check_tier(order.to, "store", from));
  const bool local = from != nullptr && to != nullptr;
  const auto blocks =
      local ? std::max(order.from_blocks.size(), order.to_blocks.size()) : order.keys.size();
  TOWPATH_CHECK(check_ids("source block ids", order.from_blocks.size(), from != nullptr, blocks));
  TOWPATH_CHECK(check_ids("destination block ids", order.to_blocks.size(), to != nullptr, blocks));

  // A copy has no keys of its own, so an empty list tells the session its group.
  const auto& keys = local ? pools_.at(order.from).no_keys : order.keys;
  for (const auto& name : {order.from, order.to})
    if (const auto pool = pools_.find(name); pool != pools_.end())
      if (const auto own = pool->second.no_keys.internals().group; own != keys.internals().group)
        return fail(errc::invalid_argument,
                    "pool {} holds group {}, but the transfer is of group {}", quote(name), own,
                    keys.internals().group);

  kv_call call{
      .verb = kv_verb::place, .keys = keys, .timeout = order.timeout, .stream = order.stream};
  if (to != nullptr) {
    call.verb = local ? kv_verb::copy : kv_verb::load;
    call.tensors = to->at_pages(order.to_blocks);
  } else {
    call.to_tier = order.to.empty() ? "memory" : order.to;
  }
  if (from == nullptr) {
    call.from_tier = order.from;
  } else if (local) {
    call.source = from->at_pages(order.from_blocks);
  } else {
    call.verb = kv_verb::store;
    call.tensors = from->at_pages(order.from_blocks);
  }
  return call;
}

} // namespace towpath
