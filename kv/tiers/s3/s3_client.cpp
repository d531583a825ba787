#include <towpath/kv/tiers/s3/s3_client.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>
#include <towpath/transports/net/curl.hpp>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>

#include <pugixml.hpp>

namespace towpath::kv::s3 {
namespace {

using namespace std::chrono_literals;

constexpr int max_attempts = 4;
constexpr auto first_backoff = 50ms;
constexpr long connect_timeout_ms = 3000;
constexpr long longest_silence_seconds = 15;
constexpr std::size_t max_error_bytes = 8192;
constexpr long buffer_bytes = 512L * 1024;

/// One try of a request, as libcurl's callbacks see it.
struct exchange {
  const curl_api& api;
  CURL* handle;
  const s3_request& request;
  const std::atomic<bool>& interrupted;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  bool has_enough = false;
  std::string error_body;

  long http_status() const {
    long code = 0;
    api.get(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static std::size_t on_read(char* into, std::size_t, std::size_t room, exchange* self) {
    const auto rest = self->request.body.subspan(self->sent);
    const auto size = std::min(room, rest.size());
    std::copy_n(rest.data(), size, reinterpret_cast<std::byte*>(into));
    self->sent += size;
    return size;
  }

  /// libcurl starts again when a kept connection turns out to be closed.
  static int on_seek(exchange* self, curl_off_t offset, int) {
    self->sent = offset;
    return CURL_SEEKFUNC_OK;
  }

  static std::size_t on_write(char* data, std::size_t, std::size_t size, exchange* self) {
    if (self->http_status() / 100 != 2) {
      self->error_body.append(data, size);
      return self->error_body.size() <= max_error_bytes ? size : 0;
    }
    const auto position = std::exchange(self->received, self->received + size);
    self->has_enough = self->request.receive &&
                       !self->request.receive(position, std::as_bytes(std::span{data, size}));
    return self->has_enough ? 0 : size;
  }

  static int on_progress(exchange* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->interrupted ? 1 : 0;
  }

  /// Only the code, since the rest of the reply can repeat the keys' id and what was signed.
  std::string error_code() const {
    pugi::xml_document reply;
    reply.load_buffer(error_body.data(), error_body.size());
    const std::string code = reply.child("Error").child_value("Code");
    const auto is_letter = [](char each) { return std::isalnum(static_cast<unsigned char>(each)); };
    return code.size() <= 64 && std::ranges::all_of(code, is_letter) ? code : "";
  }
};

class curl_client final : public s3_client {
public:
  curl_client(const curl_api& api, target where, access_keys keys)
      : api_(api), where_(std::move(where)), signing_("aws:amz:" + where_.region + ":s3"),
        keys_(std::move(keys)) {}

  ~curl_client() override {
    for (auto* handle : idle_)
      api_.cleanup(handle);
  }

  status send(const s3_request& request) override {
    for (int attempt = 1;; ++attempt) {
      auto outcome = try_once(request);
      const auto code = outcome ? errc{} : outcome.error().code;
      const bool may_pass = code == errc::unreachable || code == errc::io ||
                            (code == errc::unauthenticated && reload_keys());
      if (!may_pass || attempt == max_attempts || !pause(attempt, request.deadline))
        return outcome;
    }
  }

  void interrupt() override {
    const std::lock_guard lock{mutex_};
    interrupted_ = true;
    woken_.notify_all();
  }

private:
  bool pause(int attempt, time_point deadline) {
    const duration full = first_backoff * (1 << (attempt - 1));
    const auto until = steady_clock::now() + full / 2 +
                       duration{static_cast<std::uint64_t>(new_incarnation()) % (full / 2).count()};
    std::unique_lock lock{mutex_};
    return until < deadline &&
           !woken_.wait_until(lock, until, [this] { return interrupted_.load(); });
  }

  /// Returns whether the files have other keys by now.
  bool reload_keys() {
    auto fresh = find_keys(where_.profile);
    const std::lock_guard lock{mutex_};
    if (!fresh || *fresh == keys_)
      return false;
    keys_ = std::move(*fresh);
    return true;
  }

  /// libcurl 7 signs the query as it stands, so it is sorted and encoded here.
  std::string url_of(const s3_request& request) const {
    auto url = where_.bucket_url + '/' + percent_encode(request.key, true);
    char separator = '?';
    for (const auto& [name, value] : request.query)
      url += std::exchange(separator, '&') + name + '=' + percent_encode(value, false);
    return url;
  }

  status try_once(const s3_request& request) {
    std::unique_lock lock{mutex_};
    if (idle_.empty())
      idle_.push_back(api_.init());
    const std::unique_ptr<CURL, std::function<void(CURL*)>> handle{
        idle_.back(), [this](CURL* used) {
          api_.reset(used);
          const std::lock_guard returning{mutex_};
          idle_.push_back(used);
        }};
    idle_.pop_back();
    const auto keys = keys_;
    lock.unlock();
    if (!handle || interrupted_)
      return fail(errc::cancelled, "the request to {} could not start", where_.bucket_url);

    // Blocks carry their own checksums, and hashing them again would halve the speed.
    auto* list = api_.append(nullptr, "x-amz-content-sha256: UNSIGNED-PAYLOAD");
    if (!keys.session_token.empty())
      api_.append(list, ("x-amz-security-token: " + keys.session_token).c_str());
    const std::unique_ptr<curl_slist, decltype(api_.free_list)> headers{list, api_.free_list};
    exchange state{api_, handle.get(), request, interrupted_};
    configure(state, keys, list);
    return judge(state, api_.perform(handle.get()));
  }

  void configure(exchange& state, const access_keys& keys, curl_slist* headers) const {
    const auto set = [&](CURLoption option, auto value) { api_.set(state.handle, option, value); };
    const auto& request = state.request;
    set(CURLOPT_URL, url_of(request).c_str());
    set(CURLOPT_AWS_SIGV4, signing_.c_str());
    set(CURLOPT_USERNAME, keys.id.c_str());
    set(CURLOPT_PASSWORD, keys.secret.c_str());
    set(CURLOPT_HTTPHEADER, headers);
    set(CURLOPT_CUSTOMREQUEST, request.method);
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT_MS, connect_timeout_ms);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, longest_silence_seconds);
    if (request.deadline != never)
      set(CURLOPT_TIMEOUT_MS, std::max<long>((request.deadline - steady_clock::now()) / 1ms, 1));
    const char* bundle = std::getenv("AWS_CA_BUNDLE"); // NOLINT(concurrency-mt-unsafe)
    api_.trust(state.handle, bundle != nullptr ? bundle : "");
    set(CURLOPT_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_WRITEFUNCTION, &exchange::on_write);
    set(CURLOPT_WRITEDATA, &state);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, &exchange::on_progress);
    set(CURLOPT_XFERINFODATA, &state);
    if (std::strcmp(request.method, "PUT") != 0)
      return;
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
    set(CURLOPT_UPLOAD_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_READFUNCTION, &exchange::on_read);
    set(CURLOPT_READDATA, &state);
    set(CURLOPT_SEEKFUNCTION, &exchange::on_seek);
    set(CURLOPT_SEEKDATA, &state);
  }

  status judge(const exchange& state, CURLcode ended) const {
    const auto http = state.http_status();
    if (state.has_enough || (ended == CURLE_OK && http / 100 == 2))
      return {};
    if (http < 300)
      return fail(ended == CURLE_OPERATION_TIMEDOUT         ? errc::timeout
                  : ended == CURLE_PEER_FAILED_VERIFICATION ? errc::unauthenticated
                                                            : errc::unreachable,
                  "{}: {}", where_.bucket_url, api_.describe(ended));
    const auto code = state.error_code();
    const bool no_such_key = http == 404 && code != "NoSuchBucket" && !state.request.key.empty();
    const auto [kind, hint] =
        no_such_key   ? std::pair{errc::not_found, ""}
        : http == 404 ? std::pair{errc::invalid_argument, "; create the bucket first"}
        : http == 401 || http == 403 || code == "ExpiredToken"
            ? std::pair{errc::unauthenticated, "; check the keys and their permissions"}
        : http == 507 ? std::pair{errc::out_of_memory, ""}
        : http >= 500 || http == 429 || http == 408 || code == "RequestTimeout"
            ? std::pair{errc::io, ""}
        : http < 400 || code == "AuthorizationHeaderMalformed"
            ? std::pair{errc::invalid_argument, "; check the region"}
            : std::pair{errc::invalid_argument, ""};
    return fail(kind, "{} answered a {} with {}{}{}{}", where_.bucket_url, state.request.method,
                http, code.empty() ? "" : " ", code, hint);
  }

  const curl_api& api_;
  target where_;
  std::string signing_;
  std::mutex mutex_;
  access_keys keys_;
  std::vector<CURL*> idle_;
  std::atomic<bool> interrupted_{false};
  std::condition_variable woken_;
};

} // namespace

std::optional<std::string> s3_client::unavailable() {
  return load_curl() ? std::nullopt : std::optional{load_curl().error().message};
}

result<std::unique_ptr<s3_client>> s3_client::create(target where) {
  TOWPATH_CHECK(load_curl());
  TOWPATH_TRY(keys, find_keys(where.profile));
  return std::unique_ptr<s3_client>{
      std::make_unique<curl_client>(*load_curl(), std::move(where), std::move(keys))};
}

} // namespace towpath::kv::s3
