#include <towpath/kv/tiers/memory/memory_tier.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/kv/tiers/memory/memory_store.hpp>
#include <towpath/kv/tiers/tier.hpp>

namespace towpath::kv {
namespace {

class memory_tier final : public service_actor<tier_actor> {
public:
  memory_tier(caf::actor_config& config, std::shared_ptr<arena> memory)
      : service_actor(config, "memory tier"), store_(std::in_place, std::move(memory)) {}

  behavior_type make_behavior() override {
    return {[this](const tier_order& order) { return store_->apply(order); }};
  }

  /// Frees the arena now, although handles to this actor may live on.
  void on_exit() override { store_.reset(); }

private:
  std::optional<memory_store> store_;
};

result<running_tier> spawn_memory_tier(caf::actor_system& system, const tier_config& config) {
  TOWPATH_TRY(memory, arena::create(config.capacity, block_id_limit(config.capacity), config.id));
  return running_tier{"memory", system.spawn<memory_tier>(memory), memory};
}

} // namespace

backend memory_tier_backend() {
  const auto buffers = backend_constraints::on_devices({device_kind::cpu, device_kind::cuda});
  return {.kind = "tier",
          .name = "memory",
          .priority = 100,
          .operations = {{"store", buffers}, {"load", buffers}},
          .implementation = tier_factory{spawn_memory_tier}};
}

} // namespace towpath::kv
