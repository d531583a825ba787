#include <towpath/node/control_protocol.hpp>

#include <towpath/core/fail.hpp>

#include <nlohmann/json.hpp>

#include <unistd.h>

namespace towpath::control {
namespace {

using json = nlohmann::ordered_json;

std::string text_of(const json& document) {
  return document.dump(-1, ' ', false, json::error_handler_t::replace);
}

} // namespace

std::string encode_ticket(const channel_ticket& ticket) {
  // As numbers, because a path need not be UTF-8.
  const std::vector<std::uint8_t> address(ticket.address.begin(), ticket.address.end());
  return text_of(
      {{"transport", ticket.transport}, {"address", address}, {"secret", ticket.secret}});
}

result<channel_ticket> decode_ticket(const std::string& body) {
  try {
    const auto document = json::parse(body);
    const auto address = document.at("address").get<std::vector<std::uint8_t>>();
    return channel_ticket{document.at("transport").get<std::string>(),
                          {address.begin(), address.end()},
                          document.at("secret").get<std::string>()};
  } catch (const json::exception& problem) {
    return fail(errc::protocol, "the node's ticket is malformed: {}", problem.what());
  }
}

std::string encode_relay_wish(const relay_wish& wish) {
  return text_of({{"incarnation", wish.sender}, {"transport", wish.transport}});
}

result<relay_wish> decode_relay_wish(const std::string& body) {
  try {
    const auto document = json::parse(body);
    return relay_wish{document.at("incarnation").get<incarnation>(),
                      document.at("transport").get<std::string>()};
  } catch (const json::exception& problem) {
    return fail(errc::protocol, "the request is malformed: {}", problem.what());
  }
}

std::string encode_status(const node_identity& node, const cache_stats& cache) {
  const auto& counters = cache.counters;
  const json self{{"address", node.address},
                  {"incarnation", fmt::format("{:016x}", static_cast<std::uint64_t>(node.id))},
                  {"version", TOWPATH_VERSION},
                  {"pid", ::getpid()}};
  json document{{"members", json::array({self})},
                {"policy", cache.policy},
                {"clients", cache.clients},
                {"leases", cache.leases},
                {"waiting_stores", cache.waiting_stores},
                {"quarantined", json::array()},
                {"tiers", json::array()},
                {"namespaces", json::array()},
                {"counters",
                 {{"requested_blocks", counters.requested_blocks},
                  {"hit_blocks", counters.hit_blocks},
                  {"stored_blocks", counters.stored_blocks},
                  {"evicted_blocks", counters.evicted_blocks},
                  {"checksum_failures", counters.checksum_failures},
                  {"expired_leases", counters.expired_leases}}}};
  for (const auto& each : cache.quarantined)
    document["quarantined"].push_back({{"client", each.client}, {"bytes", each.bytes}});
  for (const auto& tier : cache.tiers)
    document["tiers"].push_back({{"name", tier.name},
                                 {"capacity_bytes", tier.capacity_bytes},
                                 {"used_bytes", tier.used_bytes},
                                 {"blocks", tier.blocks}});
  for (const auto& space : cache.namespaces)
    document["namespaces"].push_back({{"model", space.model},
                                      {"revision", space.revision},
                                      {"tenant", space.tenant},
                                      {"blocks", space.blocks},
                                      {"bytes", space.bytes}});
  return text_of(document);
}

} // namespace towpath::control
