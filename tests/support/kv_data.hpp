#pragma once

#include <towpath/kv/kv_keys.hpp>
#include <towpath/kv/kv_tensors.hpp>

namespace towpath::test {

/// Two layers of four heads in bf16, with blocks of 4 tokens and 4 KiB.
kv_model small_model();

/// `blocks` blocks' worth of tokens for `small_model`. Prompts of one number share their prefixes.
std::vector<token_id> prompt(token_id number, std::size_t blocks);

/// Dense tensors for a whole model.
class kv_data {
public:
  /// Seeded random bytes, or zeros for the seed 0.
  kv_data(const kv_model& model, std::size_t tokens, std::uint64_t seed = 0);
  kv_data(const kv_data&) = delete;
  kv_data& operator=(const kv_data&) = delete;

  const std::vector<kv_layer>& layers() const { return layers_; }

  /// One rank's heads.
  kv_tensors tensors(kv_rank rank = {}) const;

  /// Whether the first `tokens` are the same in both.
  bool equals(const kv_data& other, std::size_t tokens) const;

  bool is_zero() const;

private:
  std::vector<std::vector<std::uint8_t>> storage_;
  std::vector<kv_layer> layers_;
};

} // namespace towpath::test
