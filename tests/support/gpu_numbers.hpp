#pragma once

#include <support/gpus.hpp>
#include <support/relays.hpp>

namespace towpath::test {

/// Numbers, and their copy on the GPU.
struct gpu_numbers {
  gpu_numbers(gpu::port& way, std::size_t size, std::uint32_t first = 0)
      : here(size, first), there(way, here.values) {}

  tensor_view view() { return there.of(here.view()); }

  const numbers& fetched() {
    there.fetch();
    return here;
  }

  numbers here;
  gpu_mirror there;
};

/// For a GPU relay in a process of its own. Its pool has 4 MiB, so nothing larger can be staged.
inline std::unique_ptr<relay> make_lone_relay(const std::string& way, bool sender,
                                              const std::string& credentials) {
  // NCCL takes two ranks on one GPU only if they seem to be on two machines.
  ::setenv("NCCL_HOSTID", sender ? "sender" : "receiver", 1); // NOLINT(concurrency-mt-unsafe)
  return make_relay(way, sender,
                    {.slot_size_mb = 1,
                     .device = {device_kind::cuda},
                     .rank = sender ? 0U : 1U,
                     .credentials = credentials});
}

} // namespace towpath::test
