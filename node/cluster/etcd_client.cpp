#include <towpath/node/cluster/etcd_client.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>

#include <nlohmann/json.hpp>
#include <sodium/utils.h>

namespace towpath {
namespace {

using json = nlohmann::json;
using namespace std::chrono_literals;

constexpr duration call_timeout = 2s;
constexpr duration longest_watch = 30s;
constexpr std::size_t max_line_bytes = 16 * mib;

std::string to_base64(const std::string& bytes) {
  std::string text(sodium_base64_encoded_len(bytes.size(), sodium_base64_VARIANT_ORIGINAL), '\0');
  sodium_bin2base64(text.data(), text.size(), reinterpret_cast<const unsigned char*>(bytes.data()),
                    bytes.size(), sodium_base64_VARIANT_ORIGINAL);
  text.pop_back();
  return text;
}

std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  std::size_t size = 0;
  sodium_base642bin(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), text.data(),
                    text.size(), nullptr, &size, nullptr, sodium_base64_VARIANT_ORIGINAL);
  return bytes.substr(0, size);
}

/// The gateway sends numbers as strings, and leaves out what is zero or empty.
std::string text_at(const json& document, const char* pointer) {
  const json::json_pointer where{pointer};
  return document.contains(where) && document[where].is_string()
             ? document[where].get<std::string>()
             : "";
}

std::uint64_t number_at(const json& document, const char* pointer) {
  const auto number = parse_count(text_at(document, pointer), 0, UINT64_MAX);
  return number ? *number : 0;
}

json list_at(const json& document, const char* pointer) {
  const json::json_pointer where{pointer};
  return document.contains(where) && document[where].is_array() ? document[where] : json::array();
}

json parse(std::string_view text) {
  return json::parse(text, nullptr, false);
}

json range_of(std::string prefix) {
  json range{{"key", to_base64(prefix)}};
  ++prefix.back();
  range["range_end"] = to_base64(prefix);
  return range;
}

std::string key_in(const json& pair, const std::string& prefix) {
  return from_base64(text_at(pair, "/key")).erase(0, prefix.size());
}

/// Adds the server's own words. It sends several refusals with the status of a bad request.
error explain(error failure, const std::string& reply, const etcd_target& target) {
  const auto document = parse(reply);
  const auto message = document.is_discarded() ? printable(trim(reply).substr(0, 200))
                                               : text_at(document, "/message");
  if (message.empty())
    return failure;
  failure.message += ": " + message;
  const auto says = [&message](const char* words) {
    return message.find(words) != std::string::npos;
  };
  const auto hint =
      says("user name is empty")      ? "it has authentication on, so give etcd_user and a password"
      : says("authentication failed") ? "check etcd_user and its password"
      : says("permission denied")
          ? "the user needs to read and write the prefix " + quote(target.prefix)
      : says("CommonName") ? "with authentication on, etcd_cert must have no common name"
                           : "";
  return hint.empty() ? failure : fail(errc::unauthenticated, "{}; {}", failure.message, hint);
}

struct exchange {
  const std::function<bool(std::string_view)>& on_line;
  const std::function<bool()>& stopped;
  std::string rest;
  bool has_enough = false;

  static std::size_t on_write(char* data, std::size_t, std::size_t size, exchange* self) {
    auto& text = self->rest.append(data, size);
    for (auto end = text.find('\n', text.size() - size);
         end != std::string::npos && !self->has_enough; end = text.erase(0, end + 1).find('\n'))
      self->has_enough = !self->on_line({text.data(), end});
    return self->has_enough || text.size() > max_line_bytes ? 0 : size;
  }

  static int on_progress(exchange* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->stopped() ? 1 : 0;
  }
};

} // namespace

result<std::string> etcd_password(const etcd_target& target) {
  TOWPATH_TRY(password, target.password_file.empty()
                            ? environment_variable("TOWPATH_ETCD_PASSWORD")
                            : read_text_file(target.password_file, 64 * kib));
  password.erase(password.find_last_not_of('\n') + 1);
  if (password.empty())
    return fail(errc::invalid_argument,
                "etcd_user needs a password, in etcd_password_file or TOWPATH_ETCD_PASSWORD");
  return password;
}

etcd_client::etcd_client(const curl_api& api, etcd_target target, std::function<bool()> stopped)
    : api_(api), target_(std::move(target)), stopped_(std::move(stopped)),
      handle_(api.init(), api.cleanup) {}

status etcd_client::post(const char* path, const std::string& body, duration timeout,
                         const line_handler& on_line) {
  const auto& server = target_.endpoints[server_ % target_.endpoints.size()];
  const auto url = server + path;
  exchange state{on_line, stopped_};
  std::array<char, CURL_ERROR_SIZE> reason{};
  const auto set = [this](CURLoption option, auto value) {
    api_.set(handle_.get(), option, value);
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_POSTFIELDS, body.c_str());
  // A server that has lost its leader then refuses at once, where it would leave us waiting.
  const std::unique_ptr<curl_slist, decltype(api_.free_list)> headers{
      api_.append(nullptr, "Grpc-Metadata-hasleader: true"), api_.free_list};
  if (headers && !token_.value_or("").empty())
    api_.append(headers.get(), ("Authorization: " + token_.value_or("")).c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_PROXY, "");
  set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  set(CURLOPT_CONNECTTIMEOUT_MS, long{call_timeout / 1ms});
  set(CURLOPT_TIMEOUT_MS, long{timeout / 1ms});
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_WRITEFUNCTION, exchange::on_write);
  set(CURLOPT_WRITEDATA, &state);
  set(CURLOPT_XFERINFOFUNCTION, exchange::on_progress);
  set(CURLOPT_XFERINFODATA, &state);
  set(CURLOPT_NOPROGRESS, 0L);
  api_.trust(handle_.get(), target_.ca_file);
  for (const auto& [option, file] :
       {std::pair{CURLOPT_SSLCERT, target_.certificate_file}, {CURLOPT_SSLKEY, target_.key_file}})
    if (!file.empty())
      set(option, file.c_str());
  const auto outcome = api_.perform(handle_.get());
  long code = 0;
  api_.get(handle_.get(), CURLINFO_RESPONSE_CODE, &code);
  api_.reset(handle_.get());
  if (!state.rest.empty() && !state.has_enough && outcome == CURLE_OK)
    on_line(state.rest);
  const bool watched_to_the_end = timeout == longest_watch && outcome == CURLE_OPERATION_TIMEDOUT;
  if (code == 200 && (outcome == CURLE_OK || state.has_enough || watched_to_the_end))
    return {};
  // A refusal is no reason to leave a server that works.
  if (code / 100 != 4 || code == 404)
    ++server_;
  if (outcome == CURLE_OK || state.has_enough)
    return fail(code == 401 || code == 403 ? errc::unauthenticated : errc::io,
                "{} answers with the HTTP status {}", server, code);
  return fail(errc::unreachable, "{}: {}", server,
              reason[0] != 0 ? reason.data() : api_.describe(outcome));
}

result<std::string> etcd_client::call_once(const char* path, const std::string& body) {
  std::string reply;
  const auto posted = post(path, body, call_timeout, [&reply](std::string_view line) {
    return reply.append(line).size() <= max_line_bytes;
  });
  return posted ? result<std::string>{reply} : explain(posted.error(), reply, target_);
}

status etcd_client::log_in() {
  token_.reset();
  TOWPATH_TRY(password, etcd_password(target_));
  const json request{{"name", target_.user}, {"password", password}};
  const auto reply = call_once("/v3/auth/authenticate",
                               request.dump(-1, ' ', false, json::error_handler_t::replace));
  if (!reply && reply.error().message.find("authentication is not enabled") == std::string::npos)
    return reply.error();
  token_ = reply ? printable(text_at(parse(*reply), "/token")) : "";
  return {};
}

/// A token ends with its time, with a restart of the server, or with any change of users and roles.
/// Each has an error of its own, so every refusal is worth one new login.
result<std::string> etcd_client::call(const char* path, const std::string& body) {
  if (target_.user.empty())
    return call_once(path, body);
  if (token_)
    if (auto reply = call_once(path, body); reply || reply.error().code == errc::unreachable)
      return reply;
  TOWPATH_CHECK(log_in());
  return call_once(path, body);
}

result<std::string> etcd_client::grant_lease(duration time_to_live) {
  TOWPATH_TRY(reply, call("/v3/lease/grant", json{{"TTL", time_to_live / 1s}}.dump()));
  if (auto lease = text_at(parse(reply), "/ID"); !lease.empty())
    return lease;
  return fail(errc::protocol, "the server is no etcd: it gave no lease");
}

result<bool> etcd_client::renew_lease(const std::string& lease) {
  TOWPATH_TRY(reply, call("/v3/lease/keepalive", json{{"ID", lease}}.dump()));
  return number_at(parse(reply), "/result/TTL") != 0;
}

status etcd_client::revoke_lease(const std::string& lease) {
  TOWPATH_CHECK(call("/v3/lease/revoke", json{{"ID", lease}}.dump()));
  return {};
}

result<std::uint64_t> etcd_client::put(const std::string& key, const std::string& value,
                                       const std::string& lease) {
  const json request{{"key", to_base64(target_.prefix + key)},
                     {"value", to_base64(value)},
                     {"lease", lease.empty() ? "0" : lease}};
  TOWPATH_TRY(reply, call("/v3/kv/put", request.dump()));
  return number_at(parse(reply), "/header/revision");
}

result<etcd_client::listing> etcd_client::list() {
  TOWPATH_TRY(reply, call("/v3/kv/range", range_of(target_.prefix).dump()));
  const auto document = parse(reply);
  listing found{.revision = number_at(document, "/header/revision")};
  if (found.revision == 0)
    return fail(errc::protocol, "the server is no etcd: it gave no revision");
  for (const auto& pair : list_at(document, "/kvs"))
    found.values[key_in(pair, target_.prefix)] = from_base64(text_at(pair, "/value"));
  return found;
}

status etcd_client::watch(listing& known, const std::function<void()>& on_change) {
  auto watched = range_of(target_.prefix);
  watched["start_revision"] = std::to_string(known.revision + 1);
  const auto on_line = [&](std::string_view line) {
    const auto document = parse(line);
    const auto events = list_at(document, "/result/events");
    for (const auto& event : events) {
      const auto pair = event.contains("kv") ? event["kv"] : json{};
      known.revision = std::max(known.revision, number_at(pair, "/mod_revision"));
      if (text_at(event, "/type") == "DELETE")
        known.values.erase(key_in(pair, target_.prefix));
      else
        known.values[key_in(pair, target_.prefix)] = from_base64(text_at(pair, "/value"));
    }
    if (!events.empty())
      on_change();
    return document.contains("result") && !document["result"].contains("canceled");
  };
  return post("/v3/watch", json{{"create_request", watched}}.dump(), longest_watch, on_line);
}

} // namespace towpath
