#include <towpath/kv/kv_model.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/limits.hpp>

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
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const auto& layer = layers[index];
    if (layer.kind == layer_kind::state_space)
      return fail(
          errc::not_implemented,
          "layer {} is a state-space layer, whose state cannot be cached in blocks of tokens",
          index);
    if (layer.kv_heads == 0 || layer.key_size == 0)
      return fail(errc::invalid_argument, "layer {} needs kv_heads and key_size of at least 1",
                  index);
    bytes += layer.kv_heads * (static_cast<double>(layer.key_size) + layer.value_size);
  }
  if (bytes * block_tokens * static_cast<double>(size_of(type)) >
      static_cast<double>(kv::max_block_bytes))
    return fail(errc::invalid_argument, "a block of this model is over the limit of {}",
                format_size(kv::max_block_bytes));
  return {};
}

std::uint64_t kv_model::block_bytes() const {
  std::uint64_t elements = 0;
  for (const auto& layer : layers)
    elements += layer.kv_heads * (std::uint64_t{layer.key_size} + layer.value_size);
  return elements * block_tokens * size_of(type);
}

} // namespace towpath
