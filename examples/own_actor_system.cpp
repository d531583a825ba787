// Runs a node's actors in one's own CAF system, and uses the cache from one's own actor.

#include <towpath/node/local_node.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>

#include <iostream>

namespace {

using towpath::kv_verb;
using towpath::msg::kv_reply;
using towpath::msg::kv_request;

towpath::kv_tensors view_of(std::vector<float>& latents) {
  return *towpath::kv_tensors::dense(
      {{towpath::tensor_view::contiguous(latents.data(), towpath::dtype::f32, {1, 8, 16})}});
}

void store_then_load(caf::event_based_actor* self, const towpath::kv_client_actor& cache,
                     const towpath::kv_call& store, const towpath::kv_call& load) {
  self->request(cache, caf::infinite, kv_request{store}).then([=](const kv_reply&) {
    self->request(cache, caf::infinite, kv_request{load}).then([](const kv_reply& loaded) {
      if (loaded.outcome)
        std::cout << "loaded " << loaded.outcome->blocks << " blocks\n";
      else
        std::cerr << "error: " << loaded.outcome.error().message << '\n';
    });
  });
}

} // namespace

int main() {
  caf::actor_system_config config;
  caf::actor_system system{config};

  // Declared after the system, which waits for all actors when it is destroyed.
  const auto node = towpath::local_node::spawn(system, {.memory = 16 << 20});
  if (!node) {
    std::cerr << "error: " << node.error().message << '\n';
    return 1;
  }
  const towpath::kv_model model{"org/name", "main", towpath::dtype::f32, 4, {{1, 16, 0}}};
  const auto cache = *node->spawn_kv_client(model);

  const auto keys =
      *towpath::kv_keys::from_tokens(model, std::vector<towpath::token_id>{1, 2, 3, 4, 5, 6, 7, 8});
  std::vector<float> computed(128, 0.5F);
  std::vector<float> reused(128);
  const caf::scoped_actor self{system};
  self->wait_for(system.spawn(store_then_load, cache,
                              towpath::kv_call{kv_verb::store, keys, view_of(computed)},
                              towpath::kv_call{kv_verb::load, keys, view_of(reused)}));
  return reused == computed ? 0 : 1;
}
