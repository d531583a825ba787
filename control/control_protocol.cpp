#include <towpath/control/control_protocol.hpp>

#include <towpath/core/fail.hpp>

#include <nlohmann/json.hpp>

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

std::string encode_ticket_request(const ticket_request& asked) {
  return text_of(
      {{"incarnation", asked.sender}, {"transport", asked.transport}, {"machine", asked.machine}});
}

result<ticket_request> decode_ticket_request(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    return ticket_request{document.at("incarnation").get<incarnation>(),
                          document.at("transport").get<std::string>(),
                          document.value("machine", "")};
  });
}

std::string encode_expert_change(const expert_change& change) {
  return text_of({{"load", change.load}, {"layers", change.layers}, {"ids", change.ids}});
}

result<expert_change> decode_expert_change(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    return expert_change{document.at("load").get<bool>(), document.at("layers").get<std::string>(),
                         document.at("ids").get<std::string>()};
  });
}

std::string encode_purge(const purge_record& purge) {
  const auto field = [](const auto& name) { return name ? as_numbers(*name) : json{}; };
  return text_of({{"model", field(purge.filter.model)},
                  {"tenant", field(purge.filter.tenant)},
                  {"made_at", purge.made_at.time_since_epoch().count()}});
}

result<purge_record> decode_purge(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    const auto field = [&document](const char* key) {
      return document.at(key).is_null() ? std::nullopt
                                        : std::optional{from_numbers(document.at(key))};
    };
    return purge_record{
        {field("model"), field("tenant")},
        wall_time{std::chrono::milliseconds{document.at("made_at").get<std::int64_t>()}}};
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

std::string encode_versions(peer_versions versions) {
  return text_of({{"version", versions.own}, {"oldest", versions.oldest}});
}

result<peer_versions> decode_versions(const std::string& body) {
  return decode("the request", body, [](const json& document) {
    return peer_versions{document.at("version").get<std::uint16_t>(),
                         document.at("oldest").get<std::uint16_t>()};
  });
}

std::string encode_peer_ticket(const peer_ticket& made) {
  auto document = json::parse(encode_ticket(made.ticket));
  document["incarnation"] = made.id;
  return text_of(document);
}

result<peer_ticket> decode_peer_ticket(const std::string& body) {
  TOWPATH_TRY(ticket, decode_ticket(body));
  return decode("the node's ticket", body, [&ticket](const json& document) {
    return peer_ticket{document.at("incarnation").get<incarnation>(), ticket};
  });
}

std::string encode_expert_hosts(const expert_hosts& hosts) {
  auto document = json::array();
  for (const auto& [address, model] : hosts)
    document.push_back({{"address", address}, {"model", as_numbers(model)}});
  return text_of(document);
}

result<expert_hosts> decode_expert_hosts(const std::string& body) {
  return decode("the node's reply", body, [](const json& document) {
    expert_hosts hosts;
    for (const auto& each : document)
      hosts.emplace_back(each.at("address").get<std::string>(), from_numbers(each.at("model")));
    return hosts;
  });
}

} // namespace towpath::control
