#include <towpath/kv/kv_model.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

#include <array>
#include <optional>

namespace towpath {

status kv_model::validate() const {
  if (name.empty())
    return fail(errc::invalid_argument, "the model needs a name");
  if (std::max(name.size(), revision.size()) > kv::max_name_bytes)
    return fail(errc::invalid_argument, "a model's name and revision have at most {} bytes each",
                kv::max_name_bytes);
  if (size_of(type) == 0)
    return fail(errc::invalid_argument, "the model has an unknown dtype");
  if (block_tokens == 0)
    return fail(errc::invalid_argument, "block_tokens must be at least 1");
  if (layers.empty() || layers.size() > kv::max_layers)
    return fail(errc::invalid_argument, "the model has {} layers; it must have from 1 to {}",
                layers.size(), kv::max_layers);
  double bytes = 0;
  std::array<std::optional<bool>, kv::max_groups> holds_states;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const auto& layer = layers[index];
    const bool is_state = layer.kind == layer_kind::state_space;
    const auto group = layer.group_number();
    if (group >= kv::max_groups)
      return fail(errc::invalid_argument, "layer {} is in group {}; the last is {}", index, group,
                  kv::max_groups - 1);
    if (holds_states[group].value_or(is_state) != is_state)
      return fail(errc::invalid_argument,
                  "layer {} would put states and tokens together in group {}", index, group);
    holds_states[group] = is_state;
    if (layer.kv_heads == 0 || layer.key_size == 0)
      return fail(errc::invalid_argument, "layer {} needs kv_heads and key_size of at least 1",
                  index);
    bytes += layer.kv_heads * (static_cast<double>(layer.key_size) + layer.value_size) *
             (is_state ? 1 : block_tokens);
  }
  if (bytes * static_cast<double>(size_of(type)) > static_cast<double>(kv::max_block_bytes))
    return fail(errc::invalid_argument, "a block of this model is over the limit of {}",
                format_size(kv::max_block_bytes));
  return {};
}

std::uint64_t kv_model::block_bytes() const {
  return block_bytes(0);
}

std::uint64_t kv_model::block_bytes(std::uint32_t group) const {
  std::uint64_t elements = 0;
  for (const auto& layer : layers)
    if (layer.group_number() == group)
      elements += layer.kv_heads * (std::uint64_t{layer.key_size} + layer.value_size) *
                  (layer.kind == layer_kind::state_space ? 1 : block_tokens);
  return elements * size_of(type);
}

} // namespace towpath
