#pragma once

#include <towpath/python/bindings/arguments.hpp>

#include <towpath/client/kv_cache.hpp>

// The KV cache's arguments, which are read as those of arguments.hpp are.
namespace towpath::python {

/// What a request's keys are made from. Making them needs no GIL.
struct key_source {
  std::vector<token_id> tokens;
  /// An engine's own keys, instead of `tokens`.
  std::optional<std::vector<std::string>> names;
  key_relation relation;
  kv_scope scope;

  kv_keys keys_for(const kv_cache& cache) const;
};

key_source token_source(nb::handle tokens, nb::handle salt, nb::handle extra);
key_source engine_source(nb::handle keys, nb::handle parent, nb::handle salt, nb::handle extra);

struct held_layers {
  std::vector<kv_layer> layers;
  /// What keeps their memory alive.
  std::vector<tensor> tensors;
};

/// From a (keys, values) pair for each layer.
held_layers layers_from(nb::handle kv, bool writable);

/// None is no ids.
std::vector<std::int64_t> block_ids_from(const char* name, nb::handle given);

} // namespace towpath::python
