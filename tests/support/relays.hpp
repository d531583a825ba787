#pragma once

#include <support/checks.hpp>
#include <support/variant.hpp>

#include <towpath/client/relay.hpp>

#include <filesystem>
#include <numeric>

namespace towpath::test {

inline constexpr std::size_t one_mib = 1 << 20;

inline std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator{folder}, {});
}

/// Adjusts `options` for `way`, which is a `variant`. Senders and receivers get different RDMA
/// devices.
inline std::string relay_type_for(const std::string& way, bool sender, relay_options& options) {
  if (way == "ipv6" && options.listen == relay_options{}.listen)
    options.listen = "[::1]:0";
  options.tls = way == "tls";
  options.read_peer_memory = way != "staged";
  options.rdma_device = sender ? "rxe0" : "rxe1";
  if (way == "cuda" || way == "nccl")
    options.device = {device_kind::cuda};
  return way == "staged" ? "shm" : way == "tls" || way == "ipv6" ? "tcp" : way;
}

inline std::unique_ptr<relay> make_relay(const std::string& way, bool sender,
                                         relay_options options) {
  const auto type = relay_type_for(way, sender, options);
  return must(create_relay(type, options));
}

/// Counts up from `first`, or is all zeros.
struct numbers {
  explicit numbers(std::size_t size, std::uint32_t first = 0) : values(size / 4) {
    if (first != 0)
      std::iota(values.begin(), values.end(), first);
  }

  tensor_view view() {
    return tensor_view::contiguous(values.data(), dtype::u32, {std::ssize(values)});
  }

  bool operator==(const numbers&) const = default;

  std::vector<std::uint32_t> values;
};

struct two_stages {
  static std::unique_ptr<relay> stage(bool sender, relay_options options = {}) {
    options.slot_size_mb = std::min(options.slot_size_mb, 1.0);
    options.credentials = test_credentials();
    return make_relay(variant(), sender, options);
  }

  static bool shares_memory() { return variant() == "shm" || variant() == "staged"; }

  /// Soft-RoCE in an emulated guest is a hundred times slower than the rest.
  static int rounds(int usual) { return variant() == "rdma" ? usual / 20 : usual; }

  status get(const relay_operation& put, numbers& into) const {
    return receiver->get_async(put.metadata(), {into.view()}, {}).wait_for_completion();
  }

  bool hands_over(std::size_t size) const {
    numbers source{size, 5};
    numbers got{size};
    auto put = sender->put_async({source.view()}, {});
    must(get(put, got));
    must(put.wait_for_completion());
    return got == source;
  }

  bool all_credit_is_back() const {
    return eventually(
        [this] { return sender->stats().used_bytes + sender->stats().operations == 0; });
  }

  /// Each has a pool of 4 MiB.
  std::unique_ptr<relay> sender = stage(true, {.world_size = 4});
  std::unique_ptr<relay> receiver = stage(false, {.rank = 1});
};

} // namespace towpath::test
