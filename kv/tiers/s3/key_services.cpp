#include <towpath/kv/tiers/s3/key_services.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/program.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/s3/s3_errors.hpp>
#include <towpath/transports/net/curl.hpp>

#include <ctime>

#include <nlohmann/json.hpp>
#include <pugixml.hpp>

namespace towpath::kv::s3 {
namespace {

constexpr std::uint64_t max_reply_bytes = 256 * kib;
constexpr long connect_timeout_ms = 3000;
constexpr long call_timeout_ms = 10'000;

// ECS gives only a path on the first. The others are the agent of EKS.
constexpr std::array<std::string_view, 3> agent_hosts{"169.254.170.2", "169.254.170.23",
                                                      "fd00:ec2::23"};

struct http_call {
  std::string url;
  /// With one it is a POST.
  std::string form;
  std::string header;
  const access_keys* signer = nullptr;
  bool may_use_proxy = false;
};

struct http_reply {
  const std::function<bool()>* stopped;
  long code = 0;
  std::string body;

  static std::size_t on_write(char* data, std::size_t, std::size_t size, http_reply* self) {
    return self->body.append(data, size).size() <= max_reply_bytes ? size : 0;
  }

  static int on_progress(http_reply* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return (*self->stopped)() ? 1 : 0;
  }
};

result<http_reply> perform(const http_call& call, const key_services& services) {
  TOWPATH_TRY(api, load_curl());
  if (printable(call.header) != call.header)
    return fail(errc::invalid_argument, "its token has a control character");
  const std::unique_ptr<CURL, decltype(api.cleanup)> handle{api.init(), api.cleanup};
  const std::unique_ptr<curl_slist, decltype(api.free_list)> headers{
      call.header.empty() ? nullptr : api.append(nullptr, call.header.c_str()), api.free_list};
  http_reply reply{&services.stopped};
  const auto set = [&](CURLoption option, auto value) { api.set(handle.get(), option, value); };
  set(CURLOPT_URL, call.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  if (!call.form.empty())
    set(CURLOPT_POSTFIELDS, call.form.c_str());
  if (call.signer != nullptr) {
    set(CURLOPT_AWS_SIGV4, ("aws:amz:" + services.where.region + ":sts").c_str());
    set(CURLOPT_USERNAME, call.signer->id.c_str());
    set(CURLOPT_PASSWORD, call.signer->secret.c_str());
  }
  if (!call.may_use_proxy)
    set(CURLOPT_PROXY, "");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT_MS, connect_timeout_ms);
  set(CURLOPT_TIMEOUT_MS, call_timeout_ms);
  set(CURLOPT_WRITEFUNCTION, &http_reply::on_write);
  set(CURLOPT_WRITEDATA, &reply);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, &http_reply::on_progress);
  set(CURLOPT_XFERINFODATA, &reply);
  api.trust(handle.get(), services.where.ca_bundle);
  if (const auto ended = api.perform(handle.get()); ended != CURLE_OK)
    return failure_of_transfer(ended, api.describe(ended)).cause;
  api.get(handle.get(), CURLINFO_RESPONSE_CODE, &reply.code);
  return reply;
}

/// `code` is the service's own word for it, if any.
error refusal_in(const http_reply& reply, const std::string& code) {
  const bool may_pass = reply.code >= 500 || reply.code == 429 || code == "Throttling" ||
                        code == "IDPCommunicationError";
  return fail(may_pass ? errc::io : errc::unauthenticated, "it answered with {}{}{}", reply.code,
              code.empty() ? "" : " ", code);
}

/// Reads RFC 3339, like "2030-01-02T03:04:05.678Z". With no zone it is UTC.
result<wall_time> parse_time(std::string text) {
  std::ranges::replace(text, ' ', 'T');
  std::tm parts{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest != nullptr)
    rest += std::strspn(rest, ".0123456789");
  if (rest != nullptr && *rest != 0)
    rest = ::strptime(rest, "%z", &parts);
  if (rest == nullptr || *rest != 0)
    return fail(errc::invalid_argument, "its Expiration {} is not like 2030-01-02T03:04:05Z",
                quote(text));
  const auto offset = parts.tm_gmtoff;
  return wall_time{std::chrono::seconds{::timegm(&parts) - offset}};
}

/// `field` gives the text under a name. No error repeats any of it but the time.
result<access_keys> keys_from(const std::function<std::string(const char*)>& field) {
  access_keys keys{field("AccessKeyId"), field("SecretAccessKey"),
                   first_of({field("SessionToken"), field("Token")})};
  if (keys.id.empty() || keys.secret.empty())
    return fail(errc::invalid_argument, "its answer has no AccessKeyId and SecretAccessKey");
  if (const auto expiration = field("Expiration"); !expiration.empty()) {
    TOWPATH_TRY(time, parse_time(expiration));
    keys.expires_at = time;
  }
  return keys;
}

result<access_keys> keys_in_json(const std::string& text) {
  const auto document = nlohmann::json::parse(text, nullptr, false);
  if (!document.is_object())
    return fail(errc::invalid_argument, "its answer is not a JSON object");
  if (document.contains("Version") && document["Version"] != 1)
    return fail(errc::invalid_argument, "its answer has another Version than 1");
  return keys_from([&document](const char* name) {
    const auto found = document.find(name);
    return found != document.end() && found->is_string() ? found->get<std::string>() : "";
  });
}

result<access_keys> ask_sts(const key_services& services, const std::string& action,
                            const role& wanted, http_call call) {
  if (wanted.arn.empty())
    return fail(errc::invalid_argument, "it needs AWS_ROLE_ARN, or the profile's role_arn");
  TOWPATH_TRY(endpoint,
              check_endpoint(first_of({services.sts_endpoint,
                                       "https://" + amazon_host("sts", services.where.region)})));
  call.url = endpoint + '/';
  call.may_use_proxy = !host_of(endpoint).is_loopback();
  call.form = "Action=" + action + "&Version=2011-06-15" + call.form;
  for (const auto& [name, value] :
       {std::pair{"RoleArn", wanted.arn},
        {"RoleSessionName", first_of({wanted.session_name, "towpath-" + random_token(4)})},
        {"ExternalId", call.signer != nullptr ? wanted.external_id : ""},
        {"DurationSeconds", wanted.seconds}})
    if (!value.empty())
      call.form += fmt::format("&{}={}", name, percent_encode(value, false));
  const auto reply = perform(call, services);
  if (!reply || reply->code != 200)
    return about(endpoint,
                 reply ? refusal_in(*reply, error_field(reply->body, "Code")) : reply.error());
  pugi::xml_document document;
  document.load_buffer(reply->body.data(), reply->body.size());
  const auto keys =
      document.document_element().child((action + "Result").c_str()).child("Credentials");
  return keys_from([&keys](const char* name) { return std::string{trim(keys.child_value(name))}; });
}

result<std::string> read_token(const std::string& file) {
  TOWPATH_TRY(text, read_text_file(file, max_reply_bytes));
  return std::string{trim(text)};
}

result<access_keys> ask_agent(const key_services& services, const std::string& url) {
  const auto origin = url.substr(0, url.find_first_of("/?", url.find("://") + 3));
  TOWPATH_TRY(endpoint, check_endpoint(origin));
  // The token and the keys would cross the network in the clear.
  if (const auto host = host_of(endpoint); !endpoint.starts_with("https:") && !host.is_loopback() &&
                                           std::ranges::count(agent_hosts, host.host) == 0)
    return fail(errc::invalid_argument,
                "AWS_CONTAINER_CREDENTIALS_FULL_URI must be https, or on loopback, or the agent of "
                "ECS or EKS, unlike {}",
                endpoint);
  const auto file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  TOWPATH_TRY(token,
              file.empty() ? variable("AWS_CONTAINER_AUTHORIZATION_TOKEN") : read_token(file));
  const auto reply = perform({url, "", token.empty() ? "" : "Authorization: " + token}, services);
  if (!reply || reply->code != 200)
    return about(endpoint, reply ? refusal_in(*reply, "") : reply.error());
  return keys_in_json(reply->body);
}

result<access_keys> from(std::string_view source, result<access_keys> keys) {
  if (keys)
    return keys;
  return about(fmt::format("cannot get S3 keys from {}", source), keys.error());
}

} // namespace

/// The command is not repeated in errors, since its arguments may be secret.
result<access_keys> key_services::run_process(const std::string& command) const {
  const auto ran = run_program(command, max_reply_bytes, stopped);
  return from("the credential_process", !ran ? ran.error()
                                        : ran->succeeded
                                            ? keys_in_json(ran->output)
                                            : fail(errc::unauthenticated, "it failed, and said {}",
                                                   quote(trim(ran->errors))));
}

result<access_keys> key_services::ask_container_agent() const {
  auto url = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
  if (const auto path = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"); !path.empty())
    url = fmt::format("http://{}{}{}", agent_hosts[0], path.starts_with('/') ? "" : "/", path);
  return url.empty() ? access_keys{} : from("the container's agent", ask_agent(*this, url));
}

result<access_keys> key_services::assume_with_token(const role& wanted,
                                                    const std::string& token_file) const {
  const auto token = read_token(token_file);
  return from("the web identity",
              token ? ask_sts(*this, "AssumeRoleWithWebIdentity", wanted,
                              {.form = "&WebIdentityToken=" + percent_encode(*token, false)})
                    : token.error());
}

result<access_keys> key_services::assume_with_keys(const role& wanted,
                                                   const access_keys& source) const {
  const auto& token = source.session_token;
  return from("the role " + quote(wanted.arn),
              ask_sts(*this, "AssumeRole", wanted,
                      {.header = token.empty() ? "" : "x-amz-security-token: " + token,
                       .signer = &source}));
}

} // namespace towpath::kv::s3
