#pragma once

#include <towpath/experts/checkpoint/families.hpp>
#include <towpath/experts/checkpoint/json.hpp>

// Reads a language model's config by the rules of its family.
namespace towpath::detail::experts {

/// Null if `object` has no such key, or is no object.
inline const json& value_in(const json& object, const char* key) {
  static const json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

/// The first of `keys` that is there, or else `absent`.
inline result<std::uint32_t> count_in(const json& config, std::initializer_list<const char*> keys,
                                      std::uint32_t least, std::uint32_t most,
                                      std::optional<std::uint32_t> absent = std::nullopt) {
  for (const auto* key : keys) {
    const auto& found = value_in(config, key);
    if (found.is_null())
      continue;
    if (!found.is_number_unsigned() || found < least || found > most)
      return fail(errc::invalid_argument, "\"{}\" must be a whole number from {} to {}", key, least,
                  most);
    return found.get<std::uint32_t>();
  }
  if (!absent)
    return fail(errc::invalid_argument, "\"{}\" is missing", *keys.begin());
  return *absent;
}

/// Sets `layers` and `first_decoder_layer`.
status read_layers(const json& config, const family& kind, model_config& model);

/// Sets `gate` and `limits`. It needs the layers.
status read_activation(const json& config, const family& kind, model_config& model);

} // namespace towpath::detail::experts
