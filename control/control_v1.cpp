#include <towpath/control/control_v1.hpp>

#include <towpath/core/text.hpp>
#include <towpath/core/version.hpp>

#include <nlohmann/json.hpp>

namespace towpath::control::v1 {
namespace {

using json = nlohmann::ordered_json;

// Each list is in the order of `service` or of `scope`.
using verbs = std::vector<std::string>;
const verbs attach_verbs{"kv.attach", "experts.attach", "relay.attach"};
const verbs status_verbs{"status", "status.node"};
const verbs purge_verbs{"kv.purge", "kv.purge.node"};
const verbs hosts_verbs{"experts.hosts", "experts.model"};
constexpr const char* join_verb = "cluster.attach";
constexpr const char* change_verb = "experts.change";

template <class Enum>
std::optional<Enum> find_in(const verbs& list, const std::string& verb) {
  const auto found = std::ranges::find(list, verb);
  return found == list.end() ? std::nullopt
                             : std::optional{static_cast<Enum>(found - list.begin())};
}

std::string text_of(const json& document) {
  return document.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <class Enum>
call call_of(const verbs& list, Enum which, const json& body = json::object()) {
  return {.verb = list.at(static_cast<std::size_t>(which)), .body = text_of(body)};
}

/// As numbers, for a path or a name that need not be UTF-8.
json as_numbers(const std::optional<std::string>& text) {
  return text ? json(std::vector<std::uint8_t>(text->begin(), text->end())) : json{};
}

std::string from_numbers(const json& numbers) {
  const auto bytes = numbers.get<std::vector<std::uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

std::optional<std::string> name_in(const json& field) {
  return field.is_null() ? std::nullopt : std::optional{from_numbers(field)};
}

json describe(const channel_ticket& ticket) {
  return {{"transport", ticket.transport},
          {"address", as_numbers(ticket.address)},
          {"secret", ticket.secret}};
}

channel_ticket ticket_in(const json& body) {
  return {body.at("transport"), from_numbers(body.at("address")), body.at("secret")};
}

bool asks_for_own_model(const request& asked) {
  const auto* hosts = std::get_if<list_expert_hosts>(&asked);
  return hosts != nullptr && hosts->reach == scope::node;
}

json describe(const reply& outcome) {
  auto list = json::array();
  if (const auto* ticket = std::get_if<channel_ticket>(&outcome))
    return describe(*ticket);
  if (const auto* peer = std::get_if<peer_ticket>(&outcome)) {
    auto body = describe(peer->ticket);
    body["incarnation"] = peer->id;
    return body;
  }
  if (const auto* counts = std::get_if<purge_counts>(&outcome)) {
    for (const auto& tier : *counts)
      list.push_back({{"name", tier.name}, {"blocks", tier.blocks}});
    return {{"tiers", list}};
  }
  if (const auto* hosts = std::get_if<list_expert_hosts::reply>(&outcome)) {
    for (const auto& host : *hosts)
      list.push_back({{"address", host.address}, {"model", as_numbers(host.model)}});
    return list;
  }
  return std::get<std::uint64_t>(outcome);
}

reply reply_in(const request& asked, const json& body) {
  if (std::holds_alternative<attach>(asked))
    return ticket_in(body);
  if (std::holds_alternative<join>(asked))
    return peer_ticket{body.at("incarnation").get<incarnation>(), ticket_in(body)};
  if (std::holds_alternative<purge>(asked)) {
    purge_counts counts;
    for (const auto& tier : body.at("tiers"))
      counts.push_back({tier.at("name"), tier.at("blocks")});
    return counts;
  }
  if (std::holds_alternative<list_expert_hosts>(asked)) {
    list_expert_hosts::reply hosts;
    for (const auto& each : body)
      hosts.push_back({each.at("address"), from_numbers(each.at("model"))});
    return hosts;
  }
  return body.get<std::uint64_t>();
}

} // namespace

result<call> encode(const request& asked) {
  if (const auto* x = std::get_if<attach>(&asked))
    return call_of(
        attach_verbs, x->wanted,
        {{"incarnation", x->expected}, {"transport", x->transport}, {"machine", x->machine}});
  if (const auto* x = std::get_if<get_status>(&asked))
    return call_of(status_verbs, x->reach);
  if (const auto* x = std::get_if<list_expert_hosts>(&asked))
    return call_of(hosts_verbs, x->reach);
  if (const auto* x = std::get_if<purge>(&asked))
    return call_of(purge_verbs, x->reach,
                   {{"model", as_numbers(x->record.filter.model)},
                    {"tenant", as_numbers(x->record.filter.tenant)},
                    {"made_at", x->record.made_at.time_since_epoch().count()}});
  if (const auto* x = std::get_if<join>(&asked))
    return call_of({join_verb}, 0, {{"version", x->version}, {"oldest", x->oldest}});
  if (const auto* x = std::get_if<change_experts>(&asked))
    return call_of({change_verb}, 0, {{"load", x->load}, {"layers", x->layers}, {"ids", x->ids}});
  return fail(errc::not_implemented, "it speaks control protocol 1, and this request needs 2");
}

result<request> decode(const call& received) try {
  TOWPATH_CHECK(check_version("control", received.version, call{}.version));
  const auto& verb = received.verb;
  if (const auto reach = find_in<scope>(status_verbs, verb))
    return get_status{*reach};
  if (const auto reach = find_in<scope>(hosts_verbs, verb))
    return list_expert_hosts{*reach};
  const auto wanted = find_in<service>(attach_verbs, verb);
  const auto reach = find_in<scope>(purge_verbs, verb);
  if (!wanted && !reach && verb != join_verb && verb != change_verb)
    return fail(errc::not_implemented, "what listens there does not know {}", quote(verb));
  const auto body = json::parse(received.body);
  if (wanted)
    return attach{*wanted, body.at("incarnation").get<incarnation>(), body.at("transport"),
                  body.value("machine", "")};
  if (reach)
    return purge{*reach,
                 {{name_in(body.at("model")), name_in(body.at("tenant"))},
                  wall_time{std::chrono::milliseconds{body.at("made_at").get<std::int64_t>()}}}};
  if (verb == join_verb)
    return join{body.at("version"), body.at("oldest")};
  return change_experts{body.at("load"), body.at("layers"), body.at("ids")};
} catch (const json::exception& problem) {
  return fail(errc::protocol, "the request is malformed: {}", problem.what());
}

answer encode(const request& asked, const result<reply>& outcome) {
  if (!outcome)
    return {.code = static_cast<std::uint16_t>(outcome.error().code),
            .body = outcome.error().message};
  if (asks_for_own_model(asked))
    return {.body = std::get<list_expert_hosts::reply>(*outcome).at(0).model};
  const auto* text = std::get_if<std::string>(&*outcome);
  return {.body = text != nullptr ? *text : text_of(describe(*outcome))};
}

result<reply> decode(const request& asked, const answer& received) try {
  if (received.code != 0)
    return error{static_cast<errc>(received.code), received.body};
  if (asks_for_own_model(asked))
    return list_expert_hosts::reply{{"", received.body}};
  if (std::holds_alternative<get_status>(asked))
    return received.body;
  return reply_in(asked, json::parse(received.body));
} catch (const json::exception& problem) {
  return fail(errc::protocol, "the reply is malformed: {}", problem.what());
}

void serve(const call& received, const std::function<void(control::call)>& serve,
           std::function<void(answer)> respond) {
  const auto asked = decode(received);
  if (!asked)
    return respond(encode({}, asked.error()));
  serve({*asked, responder{[asked, respond = std::move(respond)](const result<reply>& outcome) {
           respond(encode(*asked, outcome));
         }}});
}

} // namespace towpath::control::v1
