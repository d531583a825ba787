// Puts the tier of folder_tier.hpp under a node in this program. A second node then starts with
// empty memory, and loads from that tier what the first one stored.

#include "folder_tier.hpp"

#include <towpath/client/kv_cache.hpp>

#include <iostream>
#include <numeric>

#include <unistd.h>

namespace {

constexpr std::int64_t tokens = 64;
constexpr std::int64_t latent_size = 32;

towpath::kv_tensors view_of(std::vector<float>& latents) {
  return *towpath::kv_tensors::dense({{towpath::tensor_view::contiguous(
      latents.data(), towpath::dtype::f32, {1, tokens, latent_size})}});
}

towpath::status store_restart_and_load(const std::string& folder) {
  if (auto registered = register_folder_tier(); !registered)
    return registered;
  towpath::node_config config{.memory = 16 << 20};
  config.tiers = {{.name = "folder", .size = 1 << 30, .settings = {{"path", folder}}}};

  const towpath::kv_model model{"org/name", "main", towpath::dtype::f32, 16, {{1, latent_size, 0}}};
  const auto keys =
      *towpath::kv_keys::from_tokens(model, std::vector<towpath::token_id>(tokens, 7));
  std::vector<float> computed(tokens * latent_size);
  std::iota(computed.begin(), computed.end(), 1.0F);
  {
    auto first = towpath::kv_cache::embed(config, model);
    if (!first)
      return first.error();
    if (const auto stored = first->store(keys, view_of(computed)); !stored)
      return stored.error();
    if (const auto flushed = first->flush(); !flushed)
      return flushed.error();
  }

  auto second = towpath::kv_cache::embed(config, model);
  if (!second)
    return second.error();
  std::vector<float> reused(computed.size());
  const auto blocks = second->load(keys, view_of(reused));
  if (!blocks)
    return blocks.error();
  if (reused != computed)
    return towpath::error{towpath::errc::internal, "the loaded values differ"};
  std::cout << "loaded " << *blocks << " blocks from the folder tier\n";
  return {};
}

} // namespace

int main() {
  const auto folder =
      std::filesystem::temp_directory_path() / ("own_tier-" + std::to_string(::getpid()));
  const auto outcome = store_restart_and_load(folder);
  std::filesystem::remove_all(folder);
  if (!outcome)
    std::cerr << "error: " << outcome.error().message << '\n';
  return outcome ? 0 : 1;
}
