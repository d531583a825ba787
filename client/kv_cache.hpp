#pragma once

#include <towpath/client/kv_lease.hpp>
#include <towpath/client/operation.hpp>
#include <towpath/core/rdma_settings.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/kv/kv_connection.hpp>
#include <towpath/node/node_config.hpp>

namespace towpath {

struct client_environment;

struct kv_cache_options {
  /// Empty means `TOWPATH_CREDENTIALS`, or else the user's default folder.
  std::string credentials;
  /// A transport that must be used. Empty means the best one. "shm" leaves other nodes' open.
  std::string require;
  kv_rank rank;
  duration connect_timeout = std::chrono::seconds{10};
  /// Refuses nodes that do not encrypt tcp. Those that do need no option.
  bool tls = false;
  /// The client has only the layers of this pipeline stage, and `rank` counts within the stage.
  std::uint32_t stage = 0;
  rdma_settings rdma{};
};

/// What became of a store's blocks. The three add up to the number of keys.
struct store_counts {
  std::size_t stored = 0;
  /// Cached already, or being stored by another client.
  std::size_t skipped = 0;
  /// There was no room for them, or a purge took them first.
  std::size_t refused = 0;
};

/// A connection to the KV cache of a node and its cluster, for one model. Thread-safe. Counts are
/// in blocks.
///
/// Every call takes a whole request's keys, and has a blocking and an asynchronous form. Destroying
/// the cache cancels what is in flight, waits for it, and gives back all leases.
class kv_cache {
public:
  /// `address` is HOST:PORT, the absolute path of a node's socket, or several with commas between.
  /// The first that answers is used, and the cache reconnects by itself.
  static result<kv_cache> connect(const std::string& address, kv_model model,
                                  const kv_cache_options& options = {});

  /// Starts a node inside this process, which lives as long as the cache.
  static result<kv_cache> embed(const node_config& node, kv_model model,
                                const kv_cache_options& options = {});

  /// Internal.
  static result<kv_cache> connect_in(client_environment world, const std::string& address,
                                     kv_model model);

  kv_cache(kv_cache&&) noexcept;
  kv_cache& operator=(kv_cache&&) noexcept;
  ~kv_cache();

  /// With the current revision.
  kv_model model() const;

  kv_rank rank() const;
  std::uint32_t stage() const;

  /// For after a weight update. Keys that were made before keep the old revision.
  status set_revision(std::string revision);

  /// See `kv_keys::from_tokens`.
  result<kv_keys> keys(std::span<const token_id> tokens, const kv_scope& scope = {}) const;

  /// See `kv_keys::from_engine`.
  result<kv_keys> engine_keys(std::span<const std::string> keys, const kv_scope& scope = {},
                              const key_relation& relation = {}) const;

  /// How many leading blocks are cached. It is a hint, since they may be evicted at once.
  result<std::size_t> lookup(const kv_keys& keys, duration timeout = default_timeout);
  operation<std::size_t> lookup_async(const kv_keys& keys, duration timeout = default_timeout);

  /// A `lookup` that says where each of those blocks is.
  result<std::vector<kv_source>> sources(const kv_keys& keys, duration timeout = default_timeout);
  operation<std::vector<kv_source>> sources_async(const kv_keys& keys,
                                                  duration timeout = default_timeout);

  /// The nodes that have the leading blocks themselves, the one with the most first.
  result<std::vector<kv_holder>> holders(const kv_keys& keys, duration timeout = default_timeout);
  operation<std::vector<kv_holder>> holders_async(const kv_keys& keys,
                                                  duration timeout = default_timeout);

  /// For each key, whether its block is cached whole.
  result<std::vector<bool>> contains(const kv_keys& keys, duration timeout = default_timeout);
  operation<std::vector<bool>> contains_async(const kv_keys& keys,
                                              duration timeout = default_timeout);

  /// For each key, whether its block has space but still lacks a part.
  result<std::vector<bool>> is_being_stored(const kv_keys& keys,
                                            duration timeout = default_timeout);
  operation<std::vector<bool>> is_being_stored_async(const kv_keys& keys,
                                                     duration timeout = default_timeout);

  /// Removes the blocks, and returns how many there were. Loads under way still finish.
  result<std::size_t> remove(const kv_keys& keys, duration timeout = default_timeout);
  operation<std::size_t> remove_async(const kv_keys& keys, duration timeout = default_timeout);

  /// Keeps the leading cached blocks from eviction.
  result<kv_lease> pin(const kv_keys& keys, duration timeout = default_timeout);
  operation<kv_lease> pin_async(const kv_keys& keys, duration timeout = default_timeout);

  /// Copies the leading cached blocks into `tensors`, and returns how many. A damaged block is a
  /// miss. What `tensors` hold for the request's other blocks is unspecified.
  result<std::size_t> load(const kv_keys& keys, const kv_tensors& tensors,
                           duration timeout = default_timeout);
  operation<std::size_t> load_async(const kv_keys& keys, const kv_tensors& tensors,
                                    duration timeout = default_timeout);

  /// The same for pinned blocks, with no round trip. They stay pinned.
  result<std::size_t> load(const kv_lease& pinned, const kv_tensors& tensors,
                           duration timeout = default_timeout);
  operation<std::size_t> load_async(const kv_lease& pinned, const kv_tensors& tensors,
                                    duration timeout = default_timeout);

  /// Takes space for the blocks that are missing, for as many leading ones as fit. If leases leave
  /// room for none, it waits.
  result<kv_lease> allocate(const kv_keys& keys, duration timeout = default_timeout);
  operation<kv_lease> allocate_async(const kv_keys& keys, duration timeout = default_timeout);

  /// Allocates, copies from `tensors`, and makes the blocks visible.
  result<store_counts> store(const kv_keys& keys, const kv_tensors& tensors,
                             duration timeout = default_timeout);
  operation<store_counts> store_async(const kv_keys& keys, const kv_tensors& tensors,
                                      duration timeout = default_timeout);

  /// The same into allocated space. This uses the lease up, whatever the outcome.
  result<store_counts> store(kv_lease allocated, const kv_tensors& tensors,
                             duration timeout = default_timeout);
  operation<store_counts> store_async(kv_lease allocated, const kv_tensors& tensors,
                                      duration timeout = default_timeout);

  /// Waits for this client's earlier stores, and then until the node's slower tiers have made all
  /// that they were due to get durable. Fails if one of them cannot, or with how many blocks never
  /// reached one. From its first flush on, a client's stores wait for the tiers that work.
  status flush(duration timeout = std::chrono::minutes{10});
  operation<std::size_t> flush_async(duration timeout = std::chrono::minutes{10});

  /// Tells the eviction policy why the answer to the request with these keys has ended, from which
  /// it learns how soon the conversation goes on. Call it after the store. It waits for nothing.
  void note_stop(const kv_keys& keys, stop_reason why);

  /// Internal.
  operation<kv_outcome> call_async(kv_call call);

  /// Nothing while it has lost its node and not yet found one.
  std::optional<kv_connection> connection() const;

  /// How many times this client has waited for a node since it connected.
  std::uint64_t round_trips() const;

private:
  friend class kv_worker;

  struct state;
  template <class T>
  class call_state;
  enum class mode { blocking, asynchronous };

  explicit kv_cache(std::unique_ptr<state> connected);

  template <class T>
  operation<T> start(mode how, kv_call call, const kv_lease* lease = nullptr);

  operation<std::size_t> submit(kv_call call);

  std::unique_ptr<state> state_;
};

} // namespace towpath
