#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/stop_reason.hpp>
#include <towpath/messages/tier_order.hpp>

#include <memory>
#include <optional>
#include <span>

namespace towpath::kv {

enum class use_kind : std::uint8_t {
  load,
  store,
  /// A later round of a call, or another rank's share of it, which shows no reuse.
  repeat,
};

/// One request. `blocks` has one for each key, or `no_block`, and none of them is evictable now.
struct block_use {
  use_kind kind;
  std::span<const block_key> keys;
  std::span<const block_id> blocks;
};

/// Decides which block goes next. The index tells it which may go at all: those with no lease and
/// no descendants. So no policy can take a pinned block, or a parent before its children.
class eviction_policy {
public:
  virtual ~eviction_policy() = default;

  virtual std::string_view name() const = 0;

  /// A new block, which is not evictable yet. Ids are reused.
  virtual void on_insert(block_id block) = 0;

  virtual void on_use(const block_use& use) = 0;

  /// The engine has said why a request's answer stopped. `keys` are its whole chain, and `blocks`
  /// has one for each key, or `no_block`. They are not held, and may be evictable.
  virtual void on_stop(std::span<const block_key> /*keys*/, std::span<const block_id> /*blocks*/,
                       stop_reason /*why*/) {}

  /// Called on each change. A block that is evicted or removed stops being evictable.
  virtual void set_evictable(block_id block, bool evictable) = 0;

  /// One of the evictable blocks, if there are any.
  virtual std::optional<block_id> victim() = 0;

  /// Lower is evicted first. Any two blocks that are present compare, until the next insert, use or
  /// stop.
  virtual std::uint64_t rank(block_id block) const = 0;

  // These three let `hit_curve` rank keys that the tier does not hold. The lowest worth goes first,
  // and among equals the least recently used, so the defaults describe LRU.

  /// The time in which ages are measured. It wraps around.
  virtual std::uint32_t clock() const { return 0; }

  /// The class that the latest `on_use` or `on_stop` left its key number `at` in. Class 0 stands
  /// for a key of which nothing is known.
  virtual std::uint16_t class_of(std::size_t /*at*/) const { return 0; }

  /// Never negative.
  virtual float worth(std::uint16_t /*kind*/, std::uint32_t /*age*/) const { return 0; }

  /// `on_use` now shows the loads of this many nodes, which share the storing between them.
  virtual void on_cluster_size(std::size_t /*nodes*/) {}
};

/// What a backend of the kind "policy" holds.
using policy_factory = std::function<std::unique_ptr<eviction_policy>()>;

/// Makes the policy that the registry selects. `name` may be empty.
result<std::unique_ptr<eviction_policy>> make_policy(const std::string& name);

/// Least recently used. Within a request, the last block is the first to go.
std::unique_ptr<eviction_policy> make_lru_policy();

/// Learns from the reuse that it sees. docs/kv-tiers.md says how.
std::unique_ptr<eviction_policy> make_learned_policy();

backend lru_backend();
backend learned_backend();

} // namespace towpath::kv
