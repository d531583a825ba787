#pragma once

#include <support/gpu_numbers.hpp>

namespace towpath::test {

/// Two relays that have a GPU, and by default a pool of 16 MiB each.
struct gpu_stages : with_gpu {
  static std::unique_ptr<relay> stage(const std::string& way, std::uint32_t rank,
                                      std::uint32_t pool_mib = 16) {
    return make_relay(way, rank == 0,
                      {.credits = pool_mib,
                       .slot_size_mb = 1,
                       .device = {device_kind::cuda},
                       .rank = rank,
                       .credentials = test_credentials()});
  }

  explicit gpu_stages(const std::string& way = variant())
      : sender(stage(way, 0)), receiver(stage(way, 1)) {}

  status get(const relay_operation& put, const tensor_view& into,
             duration timeout = default_timeout) const {
    return receiver->get_async(put.metadata(), {into}, {.timeout = timeout}).wait_for_completion();
  }

  /// Returns why the sender had to stage, if it did.
  std::string hand_over(std::size_t size) const {
    gpu_numbers source{*way, size, 5};
    gpu_numbers got{*way, size};
    auto put = sender->put_async({source.view()}, {});
    must(get(put, got.view()));
    must(put.wait_for_completion());
    BOOST_CHECK(got.fetched() == source.here);
    return why_staged(put);
  }

  std::string why_staged(const relay_operation& put) const {
    const auto reasons = must(receiver->explain(put.metadata())).reasons;
    return reasons.empty() ? "" : reasons.back();
  }

  std::unique_ptr<relay> sender;
  std::unique_ptr<relay> receiver;
};

} // namespace towpath::test
