#pragma once

#include <support/checks.hpp>
#include <support/kv_data.hpp>
#include <support/variant.hpp>

#include <towpath/client/kv_cache.hpp>
#include <towpath/client/node_admin.hpp>
#include <towpath/node/server.hpp>

namespace towpath::test {

inline constexpr std::size_t node_blocks = 64;
inline constexpr std::size_t block_tokens = 4;

/// A node with a real control port, and one client.
struct served {
  kv_cache connect(kv_model other = small_model(), kv_rank rank = {}) const {
    return must(kv_cache::connect(node->address(), std::move(other),
                                  {.credentials = credentials, .rank = rank}));
  }

  kv_keys keys_of(token_id number, std::size_t blocks) const {
    return must(cache.keys(prompt(number, blocks)));
  }

  store_counts put(token_id number, std::size_t blocks) {
    return must(cache.store(keys_of(number, blocks),
                            kv_data{model, blocks * block_tokens, number}.tensors()));
  }

  bool reports(const std::string& words) const {
    return eventually([&] {
      return must(node_status(node->address(), credentials)).find(words) != std::string::npos;
    });
  }

  disk_settings disk;
  kv_model model = small_model();
  std::string credentials = test_credentials();
  std::unique_ptr<server> node = must(server::start({.listen = "127.0.0.1:0",
                                                     .memory = node_blocks * 4096,
                                                     .credentials = credentials,
                                                     .disk = disk},
                                                    server::reach::control_port));
  kv_cache cache = connect();
};

} // namespace towpath::test
