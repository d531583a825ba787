#include <towpath/kv/tiers/s3/s3_client.hpp>

#include <towpath/core/backoff.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/kv/tiers/s3/key_cache.hpp>
#include <towpath/kv/tiers/s3/s3_errors.hpp>
#include <towpath/transports/net/curl.hpp>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <mutex>

namespace towpath::kv::s3 {
namespace {

using namespace std::chrono_literals;

// The first that signs S3 requests which have a body.
constexpr unsigned min_curl_version = 0x075700;

constexpr int brief_attempts = 4;
constexpr backoff pauses{50ms, 2s};

// Less than a flush waits for a silent tier, so that it can report the cause.
constexpr duration longest_patience = 15s;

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
  refusal refused;
  std::array<char, CURL_ERROR_SIZE> reason{};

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
      return self->refused.body.append(data, size).size() <= max_error_bytes ? size : 0;
    }
    const auto position = std::exchange(self->received, self->received + size);
    self->has_enough = self->request.receive &&
                       !self->request.receive(position, std::as_bytes(std::span{data, size}));
    return self->has_enough ? 0 : size;
  }

  static int on_progress(exchange* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->interrupted ? 1 : 0;
  }

  static std::size_t on_header(char* data, std::size_t, std::size_t size, exchange* self) {
    const std::string_view line{data, size};
    const auto colon = line.find(':');
    if (self->http_status() < 300 || colon == std::string_view::npos)
      return size;
    const auto name = lower_case(line.substr(0, colon));
    const std::string value{trim(line.substr(colon + 1))};
    if (name == "x-amz-bucket-region" && check_region(value))
      self->refused.region = value;
    if (const auto theirs = name == "date" ? self->api.parse_date(value.c_str(), nullptr) : 0;
        theirs > 0)
      self->refused.clock_lead = std::chrono::seconds{
          std::clamp<std::time_t>(std::time(nullptr) - theirs, INT32_MIN, INT32_MAX)};
    return size;
  }

  const refusal& read_refusal() {
    refused.status = http_status();
    if (refused.region.empty())
      refused.region = error_field(refused.body, "Region");
    return refused;
  }

  duration asked_pause() const {
    curl_off_t seconds = 0;
    api.get(handle, CURLINFO_RETRY_AFTER, &seconds);
    return std::chrono::seconds{std::clamp<curl_off_t>(seconds, 0, longest_patience / 3s)};
  }
};

/// How one try ended.
struct attempt {
  /// Nothing after a success.
  std::optional<failure> failed;
  duration asked_pause{};
};

class curl_client final : public s3_client {
public:
  curl_client(const curl_api& api, target where)
      : api_(api), where_(std::make_shared<const target>(std::move(where))),
        is_local_(host_of(where_->endpoint).is_loopback()) {}

  ~curl_client() override {
    for (auto* handle : idle_)
      api_.cleanup(handle);
  }

  status send(const s3_request& request) override {
    const auto patient_until = steady_clock::now() + longest_patience;
    auto waits = pauses;
    for (int tries = 1;; ++tries) {
      const auto [failed, asked_pause] = try_once(request);
      if (!failed)
        return {};
      const auto again = failed->again;
      const bool is_patient =
          again == retry::patiently || (again == retry::with_new_keys && has_worked_);
      // Requests that failed together must not come back together.
      const auto half = waits.next() / 2;
      const auto until = steady_clock::now() + std::max(half, asked_pause) +
                         duration{static_cast<std::uint64_t>(new_incarnation()) % half.count()};
      if (again == retry::no ||
          (tries >= brief_attempts && !(is_patient && until < patient_until)) ||
          until >= request.deadline || !pause(until))
        return failed->cause;
    }
  }

  void interrupt() override {
    const std::lock_guard lock{mutex_};
    interrupted_ = true;
    woken_.notify_all();
  }

private:
  bool pause(time_point until) {
    std::unique_lock lock{mutex_};
    return !woken_.wait_until(lock, until, [this] { return interrupted_.load(); });
  }

  /// libcurl 7 signs the query as it stands, so it is sorted and encoded here.
  static std::string url_of(const target& where, const s3_request& request) {
    auto url = where.bucket_url + '/' + percent_encode(request.key, true);
    char separator = '?';
    for (const auto& [name, value] : request.query)
      url += std::exchange(separator, '&') + name + '=' + percent_encode(value, false);
    return url;
  }

  attempt try_once(const s3_request& request) {
    std::unique_lock lock{mutex_};
    const auto where = where_;
    lock.unlock();
    const auto keys =
        keys_.get(*where, [&] { return interrupted_ || steady_clock::now() >= request.deadline; });
    if (!keys) {
      const auto code = keys.error().code;
      const bool is_setting = code == errc::invalid_argument || code == errc::unauthenticated;
      return {failure{keys.error(), has_worked_ || !is_setting ? retry::patiently : retry::no}};
    }
    auto ended = exchange_with(*where, *keys, request);
    if (!ended.failed)
      has_worked_ = true;
    else if (ended.failed->cause.code == errc::unauthenticated && ended.failed->again != retry::no)
      keys_.on_refused(*keys);
    return ended;
  }

  attempt exchange_with(const target& where, const access_keys& keys, const s3_request& request) {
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
    lock.unlock();
    if (!handle || interrupted_)
      return {
          failure{fail(errc::cancelled, "the request to {} could not start", where.bucket_url)}};

    // Blocks carry their own checksums, and hashing them again would halve the speed.
    auto* list = api_.append(nullptr, "x-amz-content-sha256: UNSIGNED-PAYLOAD");
    if (!keys.session_token.empty())
      api_.append(list, ("x-amz-security-token: " + keys.session_token).c_str());
    const std::unique_ptr<curl_slist, decltype(api_.free_list)> headers{list, api_.free_list};
    exchange state{api_, handle.get(), request, interrupted_};
    configure(state, where, keys, list);
    return judge(state, where, api_.perform(handle.get()));
  }

  void configure(exchange& state, const target& where, const access_keys& keys,
                 curl_slist* headers) const {
    const auto set = [&](CURLoption option, auto value) { api_.set(state.handle, option, value); };
    const auto& request = state.request;
    set(CURLOPT_URL, url_of(where, request).c_str());
    set(CURLOPT_AWS_SIGV4, ("aws:amz:" + where.region + ":s3").c_str());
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
    api_.trust(state.handle, where.ca_bundle);
    // A proxy's loopback is not ours.
    if (is_local_)
      set(CURLOPT_PROXY, "");
    set(CURLOPT_ERRORBUFFER, state.reason.data());
    set(CURLOPT_BUFFERSIZE, buffer_bytes);
    set(CURLOPT_WRITEFUNCTION, &exchange::on_write);
    set(CURLOPT_WRITEDATA, &state);
    set(CURLOPT_HEADERFUNCTION, &exchange::on_header);
    set(CURLOPT_HEADERDATA, &state);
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

  attempt judge(exchange& state, const target& where, CURLcode ended) {
    const auto http = state.http_status();
    if (state.has_enough || (ended == CURLE_OK && http / 100 == 2))
      return {};
    if (http < 300) {
      const char* reason = state.reason[0] != 0 ? state.reason.data() : api_.describe(ended);
      return {failure_of_transfer(ended, where.bucket_url + ": " + reason)};
    }
    const auto& reply = state.read_refusal();
    auto failed = failure_of_reply(reply, !state.request.key.empty());
    failed.cause.message = fmt::format("{} answered a {} with {}", where.bucket_url,
                                       state.request.method, failed.cause.message);
    if (http <= 400 && !reply.region.empty() && reply.region != where.region) {
      move_to(reply.region);
      failed.again = retry::briefly;
    }
    return {failed, state.asked_pause()};
  }

  void move_to(const std::string& region) {
    const std::lock_guard lock{mutex_};
    if (where_->region == region)
      return;
    note_warning(
        "wrong_region", "s3",
        fmt::format("the bucket {} is in the region {}, not {}; s3_region saves this detour",
                    where_->bucket, region, where_->region));
    auto moved = *where_;
    moved.set_region(region);
    where_ = std::make_shared<const target>(std::move(moved));
  }

  const curl_api& api_;
  std::shared_ptr<const target> where_;
  bool is_local_;
  key_cache keys_;
  std::atomic<bool> has_worked_{false};
  std::mutex mutex_;
  std::vector<CURL*> idle_;
  std::atomic<bool> interrupted_{false};
  std::condition_variable woken_;
};

} // namespace

std::optional<std::string> s3_client::unavailable() {
  const auto& api = load_curl();
  if (!api)
    return api.error().message;
  if (const auto* found = api->version_info(CURLVERSION_FIRST);
      found->version_num < min_curl_version)
    return fmt::format("libcurl {} is older than 7.87; the portable wheel has its own",
                       found->version);
  return std::nullopt;
}

result<std::unique_ptr<s3_client>> s3_client::create(target where) {
  if (const auto reason = unavailable())
    return error{errc::no_capable_backend, *reason};
  return std::unique_ptr<s3_client>{std::make_unique<curl_client>(*load_curl(), std::move(where))};
}

} // namespace towpath::kv::s3
