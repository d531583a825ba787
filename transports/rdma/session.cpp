#include <towpath/transports/rdma/session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/transfer_errors.hpp>
#include <towpath/core/version.hpp>

namespace towpath::rdma {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t protocol_version = 1;
constexpr std::uint32_t attempts = 3;
constexpr auto first_backoff = 50ms;
constexpr auto answer_timeout = 10s;
constexpr auto shutdown_time = 500ms;
constexpr std::size_t max_unread_messages = 16;

enum class side_verb : std::uint32_t { offer = 1, answer = 2, broken = 3 };

} // namespace

struct session::side_message {
  side_verb verb{};
  error failure{errc{}};
  endpoint from;
  arena_keys keys;

  static result<side_message> decode(std::span<const std::byte> bytes) {
    wire_reader read{bytes};
    std::uint32_t version = 0;
    side_message message;
    read(version, message.verb, message.failure.code, message.failure.message, message.from,
         message.keys);
    TOWPATH_CHECK(check_version("rdma", version, protocol_version));
    if (!read.complete())
      return fail(errc::protocol, "the peer's RDMA endpoint is malformed");
    return message;
  }
};

void session::on_side_frame(const frame& content) {
  const auto message = side_message::decode(content.payload);
  if (!message || message->verb == side_verb::broken)
    return end(message ? message->failure : message.error());
  const std::lock_guard lock{mutex_};
  if (mail_.size() < max_unread_messages)
    mail_.push_back(content.payload);
  changed_.notify_all();
  if (pair_)
    pair_->interrupt();
}

void session::on_side_closed(const error& reason) {
  peer_has_gone_ = true;
  end(reason);
}

void session::end(const error& reason) {
  const std::lock_guard lock{mutex_};
  if (!ended_)
    ended_ = reason;
  changed_.notify_all();
  if (pair_)
    pair_->interrupt();
}

error session::run(const std::function<void()>& opened, const std::function<void(frame)>& deliver) {
  auto outcome = inviter_ ? accept_offers() : connect_with_retries();
  if (outcome) {
    {
      const std::lock_guard lock{mutex_};
      open_ = true;
    }
    opened();
    outcome = serve_until(
        *pair_, [] { return false; }, deliver);
    // A last reply may be on its way out, or in.
    const auto limit = steady_clock::now() + shutdown_time;
    while (pair_->serve(pair_->sending() ? limit : time_point{}, deliver) && pair_->sending() &&
           !peer_has_gone_ && steady_clock::now() < limit) {
    }
  }
  end(outcome.error());
  std::unique_lock lock{mutex_};
  open_ = false;
  const auto last = std::move(pair_);
  auto reason = *ended_;
  lock.unlock();
  if (reason.code == errc::io || reason.code == errc::unreachable)
    static_cast<void>(tell({side_verb::broken, reason}));
  if (last)
    last->drain(reason);
  return reason;
}

result<std::shared_ptr<queue_pair>> session::pair() {
  const std::lock_guard lock{mutex_};
  if (!open_ || ended_)
    return closed_channel();
  return pair_;
}

status session::connect_with_retries() {
  for (std::uint32_t attempt = 1;; ++attempt) {
    const auto outcome = offer(attempt);
    if (outcome)
      return {};
    std::unique_lock lock{mutex_};
    if (attempt == attempts)
      return fail(errc::unreachable, "{} tries to connect failed; the last: {}", attempts,
                  outcome.error().message);
    if (changed_.wait_for(lock, first_backoff * (1U << (attempt - 1)),
                          [this] { return ended_.has_value(); }))
      return *ended_;
  }
}

status session::offer(std::uint32_t attempt) {
  log(log_level::debug, "connecting over {}, try {}", card_->name, attempt);
  TOWPATH_TRY(fresh, renew_pair());
  TOWPATH_CHECK(tell({.verb = side_verb::offer, .from = fresh->local()}));
  TOWPATH_TRY(answer, next_message(steady_clock::now() + answer_timeout));
  if (answer.failure.code != errc{})
    return answer.failure;
  keys_ = answer.keys;
  TOWPATH_CHECK(fresh->connect(answer.from));
  TOWPATH_CHECK(fresh->probe());
  return serve_until(*fresh, [&] { return fresh->proven(); }, {});
}

status session::accept_offers() {
  for (;;) {
    TOWPATH_TRY(offered, next_message(steady_clock::now() + answer_timeout));
    const auto fresh = renew_pair();
    const auto ready = fresh ? (*fresh)->connect(offered.from) : fresh.error();
    TOWPATH_CHECK(tell(
        ready ? side_message{.verb = side_verb::answer, .from = (*fresh)->local(), .keys = keys_}
              : side_message{side_verb::answer, ready.error()}));
    const auto probed_or_offered_again = [&] {
      const bool proven = (*fresh)->proven();
      const std::lock_guard lock{mutex_};
      return proven || !mail_.empty();
    };
    if (ready && serve_until(**fresh, probed_or_offered_again, {}) && (*fresh)->proven())
      return {};
  }
}

/// The pair of a failed try is destroyed here.
result<std::shared_ptr<queue_pair>> session::renew_pair() {
  TOWPATH_TRY(fresh, queue_pair::create(card_, inviter_));
  const std::lock_guard lock{mutex_};
  return pair_ = fresh;
}

result<session::side_message> session::next_message(time_point deadline) {
  std::unique_lock lock{mutex_};
  if (!changed_.wait_until(lock, deadline, [this] { return ended_ || !mail_.empty(); }))
    return fail(errc::timeout, "the peer did not send its RDMA endpoint in time");
  if (ended_)
    return *ended_;
  const auto bytes = std::move(mail_.front());
  mail_.pop_front();
  return side_message::decode(bytes);
}

status session::tell(const side_message& message) {
  wire_writer write;
  write(protocol_version, message.verb, message.failure.code, message.failure.message, message.from,
        message.keys);
  return side_.send(channel_, {frame_kind::notice, 0, write.take()});
}

status session::serve_until(queue_pair& served, const std::function<bool()>& done,
                            const std::function<void(frame)>& deliver) {
  // The first turn does not wait, since frames may have come with the probe.
  for (auto deadline = time_point{}; !done(); deadline = never) {
    if (const std::lock_guard lock{mutex_}; ended_)
      return *ended_;
    TOWPATH_CHECK(served.serve(deadline, deliver));
  }
  return {};
}

} // namespace towpath::rdma
