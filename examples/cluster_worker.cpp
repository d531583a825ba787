// Two KV workers, as actors, on a cluster of two nodes. One stores the blocks of a prompt at its
// node, and the other loads them through its own. The nodes could as well be `towpath serve`.

#include <towpath/client/kv_actors.hpp>
#include <towpath/client/remote_node.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>

#include <iostream>

namespace {

using namespace towpath;

/// One layer of an engine's paged KV memory: 8 pages of 4 tokens, with 16 numbers for each.
kv_pool pool_of(std::vector<float>& pages) {
  return {.tensors = {tensor_view::contiguous(pages.data(), dtype::f32, {8, 4, 16})},
          .layout = paged_layout::page_token_latent,
          .blocks = 8};
}

void hand_over(caf::event_based_actor* self, const kv_worker_actor& prefill,
               const kv_worker_actor& decode, const kv_keys& keys) {
  const kv_transfer_order store{.from = "device", .keys = keys, .from_blocks = {0, 1}};
  const kv_transfer_order load{.to = "device", .keys = keys, .to_blocks = {6, 7}};
  self->request(prefill, caf::infinite, msg::kv_transfer_request{store})
      .then([=](const msg::kv_reply&) {
        self->request(decode, caf::infinite, msg::kv_transfer_request{load})
            .then([](const msg::kv_reply& loaded) {
              std::cout << "loaded " << loaded.outcome->blocks << " blocks\n";
            });
      });
}

void purge(caf::event_based_actor* self, const remote_node& node) {
  self->request(node, caf::infinite, msg::purge_request{{.model = "org/name"}})
      .then([](const msg::purge_reply& reply) {
        std::cout << "purged " << reply.counts->at(0).blocks << " blocks\n";
      });
}

} // namespace

int main() {
  caf::actor_system_config config;
  caf::actor_system system{config};

  node_config settings{.listen = "127.0.0.1:0", .memory = 16 << 20};
  const auto first = *local_node::listen(system, settings);
  settings.cluster.join = first.address();
  const auto second = *local_node::listen(system, settings);

  const kv_model model{"org/name", "main", dtype::f32, 4, {{1, 16, 0}}};
  std::vector<float> computed(512, 0.5F);
  std::vector<float> reused(512);
  const auto prefill = *spawn_kv_worker(first, model, {pool_of(computed)});
  const auto decode = *spawn_kv_worker(system, second.address(), model, {pool_of(reused)});
  const auto control = *spawn_remote_node(system, second.address());

  const auto keys = *kv_keys::from_tokens(model, std::vector<token_id>{1, 2, 3, 4, 5, 6, 7, 8});
  const caf::scoped_actor self{system};
  self->wait_for(system.spawn(hand_over, prefill, decode, keys));
  self->wait_for(system.spawn(purge, control));
  return reused.back() == 0.5F && reused.front() == 0 ? 0 : 1;
}
