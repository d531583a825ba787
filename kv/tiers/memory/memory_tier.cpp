#include <towpath/kv/tiers/memory/memory_tier.hpp>

#include <towpath/actors/service_actor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/kv/footprint.hpp>
#include <towpath/kv/tiers/memory/memory_store.hpp>

namespace towpath::kv {
namespace {

constexpr auto tier_name = "memory";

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

} // namespace

result<top_tier> spawn_top_tier(caf::actor_system& system, std::uint64_t capacity, incarnation id) {
  TOWPATH_CHECK(backend_registry::global().validate(tier_name, {"tier", "store"}));
  TOWPATH_TRY(memory, arena::create(capacity, block_id_limit(capacity), id));
  return top_tier{tier_name, system.spawn<memory_tier>(memory), memory};
}

backend memory_tier_backend() {
  const auto buffers = backend_constraints::on_devices({device_kind::cpu, device_kind::cuda});
  return {.kind = "tier",
          .name = tier_name,
          .priority = 100,
          .operations = {{"store", buffers}, {"load", buffers}}};
}

} // namespace towpath::kv
