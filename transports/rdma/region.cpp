#include <towpath/transports/rdma/region.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/rdma/topology.hpp>

#include <algorithm>

namespace towpath::rdma {

result<std::shared_ptr<region>> region::create(const card_list& cards, std::span<std::byte> memory,
                                               unsigned access, gpu::device* holder,
                                               card_set wanted) {
  auto made = std::make_shared<region>(
      region{memory, std::vector<registration>(cards.size()), std::vector<int>(cards.size())});
  std::optional<gpu::dma_buffer> exported;
  if (holder != nullptr) {
    made->distances = distances_to(cards, *holder);
    if (auto buffer = holder->export_dma_buffer(gpu::address_of(memory.data()), memory.size()))
      exported = std::move(*buffer);
  }
  std::vector<std::pair<std::string, error>> refusals;
  for (std::size_t at = 0; at < cards.size(); ++at) {
    if (!wanted[at])
      continue;
    if (auto keys = cards[at]->register_memory(memory, access, exported ? &*exported : nullptr))
      made->registrations[at] = std::move(*keys);
    else
      refusals.emplace_back(cards[at]->name, keys.error());
  }
  const std::string_view hint =
      holder != nullptr ? "GPUDirect needs dma-buf or nvidia-peermem" : "see ulimit -l";
  if (std::ranges::none_of(made->registrations, [](const auto& each) { return each != nullptr; }))
    return fail(errc::out_of_memory, "{}; {}",
                refusals.empty() ? "no card is connected" : refusals[0].second.message, hint);
  for (const auto& [name, reason] : refusals)
    note_warning("rdma_degraded", name,
                 fmt::format("some bytes go around a card: {}; {}", reason.message, hint));
  return made;
}

key_list region::remote_keys() const {
  key_list keys;
  keys.reserve(registrations.size());
  for (const auto& each : registrations)
    keys.push_back(each ? std::int64_t{each->rkey} : no_key);
  return keys;
}

} // namespace towpath::rdma
