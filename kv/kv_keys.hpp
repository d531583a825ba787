#pragma once

#include <towpath/kv/kv_model.hpp>

#include <array>
#include <memory>
#include <optional>
#include <span>

namespace towpath {

using token_id = std::uint32_t;

/// A BLAKE2b-256 digest. The same on every machine and in every release.
struct block_key {
  std::array<std::uint8_t, 32> bytes{};

  auto operator<=>(const block_key&) const = default;
};

/// What shapes a request's KV bytes besides the model and the tokens.
struct kv_scope {
  /// The tenant. Tenants never share blocks.
  std::string salt;
  /// An adapter's name, the hashes of images, and the like.
  std::vector<std::string> extra;
};

/// How an engine's own keys relate, which tells eviction to take descendants first.
struct key_relation {
  /// Whether each key continues the one before it. If not, all are children of `parent`.
  bool chained = true;
  std::optional<std::string> parent;
};

/// The keys of one request's blocks. Immutable, and cheap to copy.
class kv_keys {
public:
  /// No keys.
  kv_keys() = default;

  /// One key for each whole block of `tokens`, covering all the tokens up to its end.
  static result<kv_keys> from_tokens(const kv_model& model, std::span<const token_id> tokens,
                                     const kv_scope& scope = {});

  /// One key for each of an engine's own, which may be any bytes. Model and scope are mixed in.
  static result<kv_keys> from_engine(const kv_model& model, std::span<const std::string> keys,
                                     const kv_scope& scope = {}, const key_relation& relation = {});

  /// The keys of another group's blocks, at these keys' positions from `first` up to `end`. They
  /// descend from the block at the last of those positions, so they are evicted before it. A
  /// group of states has in position `n` the state after `n + 1` blocks.
  result<kv_keys> of_group(std::uint32_t group, std::size_t first, std::size_t end) const;

  /// The same keys, which now descend from the last of `earlier`. Chain the groups of one position
  /// with it, and they are evicted together.
  kv_keys after(const kv_keys& earlier) const;

  /// The same keys, none of which continues another.
  kv_keys unchained() const;

  std::span<const block_key> blocks() const;
  std::size_t size() const { return blocks().size(); }

  /// Internal.
  struct contents;
  const contents& internals() const;

private:
  explicit kv_keys(std::shared_ptr<const contents> made) : contents_(std::move(made)) {}

  std::shared_ptr<const contents> contents_;
};

} // namespace towpath
