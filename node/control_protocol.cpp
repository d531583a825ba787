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

/// As numbers, for a path or a name that need not be UTF-8.
json as_numbers(const std::string& text) {
  return std::vector<std::uint8_t>(text.begin(), text.end());
}

std::string from_numbers(const json& numbers) {
  const auto bytes = numbers.get<std::vector<std::uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

template <class Read>
auto decode(std::string_view what, const std::string& body, Read read)
    -> result<decltype(read(json{}))> {
  try {
    return read(json::parse(body));
  } catch (const json::exception& problem) {
    return fail(errc::protocol, "{} is malformed: {}", what, problem.what());
  }
}

json describe(const tier_stats& tier) {
  json row{{"name", tier.name},
           {"capacity_bytes", tier.capacity_bytes},
           {"used_bytes", tier.used_bytes},
           {"blocks", tier.blocks}};
  if (const auto& counters = tier.counters)
    row.update({{"unwritten_blocks", tier.unwritten_blocks},
                {"written_blocks", counters->written_blocks},
                {"read_blocks", counters->read_blocks},
                {"evicted_blocks", counters->evicted_blocks},
                {"skipped_writes", counters->skipped_writes},
                {"checksum_failures", counters->checksum_failures},
                {"failures", counters->failures},
                {"problem", tier.problem}});
  return row;
}

} // namespace

std::string encode_ticket(const channel_ticket& ticket) {
  return text_of({{"transport", ticket.transport},
                  {"address", as_numbers(ticket.address)},
                  {"secret", ticket.secret}});
}

result<channel_ticket> decode_ticket(const std::string& body) {
  return decode("the node's ticket", body, [](const json& document) {
    return channel_ticket{document.at("transport").get<std::string>(),
                          from_numbers(document.at("address")),
                          document.at("secret").get<std::string>()};
  });
}

std::string encode_ticket_wish(const ticket_wish& wish) {
  return text_of({{"incarnation", wish.sender}, {"transport", wish.transport}});
}

result<ticket_wish> decode_ticket_wish(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    return ticket_wish{document.at("incarnation").get<incarnation>(),
                       document.at("transport").get<std::string>()};
  });
}

std::string encode_expert_change(const expert_change& change) {
  return text_of(
      {{"load", change.load}, {"layers", change.which.layers}, {"ids", change.which.ids}});
}

result<expert_change> decode_expert_change(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    return expert_change{
        document.at("load").get<bool>(),
        {document.at("layers").get<std::string>(), document.at("ids").get<std::string>()}};
  });
}

std::string encode_purge(const purge_filter& filter) {
  const auto field = [](const auto& name) { return name ? as_numbers(*name) : json{}; };
  return text_of({{"model", field(filter.model)}, {"tenant", field(filter.tenant)}});
}

result<purge_filter> decode_purge(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    const auto field = [&document](const char* key) {
      return document.at(key).is_null() ? std::nullopt
                                        : std::optional{from_numbers(document.at(key))};
    };
    return purge_filter{field("model"), field("tenant")};
  });
}

std::string encode_purged(const purge_counts& counts) {
  json document{{"tiers", json::array()}};
  for (const auto& tier : counts)
    document["tiers"].push_back({{"name", tier.name}, {"blocks", tier.blocks}});
  return text_of(document);
}

result<purge_counts> decode_purged(const std::string& body) {
  return decode("the node's reply", body, [](const json& document) {
    purge_counts counts;
    for (const auto& tier : document.at("tiers"))
      counts.push_back(
          {tier.at("name").get<std::string>(), tier.at("blocks").get<std::uint64_t>()});
    return counts;
  });
}

std::string encode_status(const node_identity& node, const cache_stats& cache,
                          const expert_stats* experts) {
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
                {"groups", json::array()},
                {"counters",
                 {{"requested_blocks", counters.requested_blocks},
                  {"hit_blocks", counters.hit_blocks},
                  {"stored_blocks", counters.stored_blocks},
                  {"evicted_blocks", counters.evicted_blocks},
                  {"checksum_failures", counters.checksum_failures},
                  {"expired_leases", counters.expired_leases},
                  {"read_timeouts", counters.read_timeouts}}}};
  if (experts != nullptr)
    document["experts"] = {{"model", experts->model},
                           {"numerics", experts->numerics},
                           {"count", experts->experts},
                           {"weight_bytes", experts->weight_bytes},
                           {"clients", experts->clients},
                           {"queued_calls", experts->queued_calls},
                           {"queued_bytes", experts->queued_bytes},
                           {"calls", experts->counters.calls},
                           {"rows", experts->counters.rows},
                           {"batches", experts->counters.batches},
                           {"refused_calls", experts->counters.refused_calls},
                           {"expired_calls", experts->counters.expired_calls}};
  for (const auto& each : cache.quarantined)
    document["quarantined"].push_back({{"client", each.client}, {"bytes", each.bytes}});
  for (const auto& tier : cache.tiers)
    document["tiers"].push_back(describe(tier));
  for (const auto& group : cache.groups)
    document["groups"].push_back({{"name", group.name},
                                  {"world_size", group.world_size},
                                  {"workers", group.workers},
                                  {"ready", group.ready}});
  for (const auto& space : cache.namespaces)
    document["namespaces"].push_back({{"model", space.model},
                                      {"revision", space.revision},
                                      {"tenant", space.tenant},
                                      {"tier", space.tier},
                                      {"blocks", space.blocks},
                                      {"bytes", space.bytes}});
  return text_of(document);
}

} // namespace towpath::control
