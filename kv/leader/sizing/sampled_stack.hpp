#pragma once

#include <towpath/kv/leader/policy/eviction_policy.hpp>

#include <array>
#include <vector>

namespace towpath::kv {

/// Miniature caches of several sizes over one sample of the keys, which evict as a real policy
/// would.
///
/// Each cache holds all that the smaller ones do. So a key has one entry, whose level is the
/// smallest cache that holds it, and an eviction moves it to the next level.
class sampled_stack {
public:
  /// As a level, this means that no cache holds the key.
  static constexpr std::size_t levels = 6;
  static constexpr std::size_t max_entries = 8192;

  /// Stands for a key, and is spread evenly over its range.
  using key_bits = std::uint64_t;

  explicit sampled_stack(const eviction_policy& policy);

  std::size_t size() const { return max_entries - members_[levels].size(); }

  /// Starts the next request. `evict` spares the keys that it touches.
  void begin_request() {
    ++request_;
    now_ = policy_->clock();
  }

  struct sighting {
    std::size_t level;
    /// How often the key has been counted before, since it entered the caches.
    std::size_t earlier_counts;
  };

  /// Uses a key, which brings it to level `nearest` unless it is nearer already. Without `kind` it
  /// keeps its class. Returns where it was. There must be room for another entry.
  sighting touch(key_bits key, std::size_t nearest, std::optional<std::uint16_t> kind,
                 bool is_counted);

  /// Starts a key's wait anew in another class, without bringing it back into any cache.
  void reclassify(key_bits key, std::uint16_t kind);

  /// Evicts until each cache has about as many entries as `sizes` says.
  void evict(const std::array<std::size_t, levels>& sizes);

  /// Forgets the keys above `limit`.
  void thin_out(key_bits limit);

private:
  using entry_id = std::uint16_t;
  static constexpr entry_id no_entry = max_entries;
  static constexpr std::uint16_t max_counts = 8191;

  struct entry {
    key_bits key;
    std::uint32_t time;
    std::uint32_t request;
    /// The next entry of the same bucket.
    entry_id next;
    /// Its place among the members of its level.
    entry_id position;
    std::uint16_t kind;
    std::uint16_t level : 3;
    /// Stops at `max_counts`.
    std::uint16_t counts : 13;
  };

  /// The link that points to the key's entry, or that ends its bucket.
  entry_id& link_to(key_bits key);
  void move(entry_id id, std::size_t level);
  void demote(std::size_t level, std::size_t count);

  const eviction_policy* policy_;
  std::vector<entry> entries_;
  std::vector<entry_id> buckets_;
  /// The entries of each level, and then the free ones.
  std::array<std::vector<entry_id>, levels + 1> members_;
  std::vector<std::uint64_t> ranks_;
  std::uint32_t request_ = 0;
  std::uint32_t now_ = 0;
};

} // namespace towpath::kv
