#include <towpath/experts/router/host_link.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t max_awaited = 4096;

// A host that gets no requests sends no new report of its load, so the last one has to expire.
constexpr auto report_lifetime = std::chrono::milliseconds{100};

// The weight of the old average against a new time.
constexpr std::uint64_t smoothing = 7;

} // namespace

void host_link::on_opened(std::shared_ptr<transport> path, channel_id channel) {
  path_ = std::move(path);
  channel_ = channel;
}

void host_link::on_catalogue(std::shared_ptr<const catalogue> offer) {
  const std::lock_guard lock{mutex_};
  offer_ = std::move(offer);
}

void host_link::close(const error& reason) {
  std::unique_lock lock{mutex_};
  if (!offer_)
    return;
  offer_ = reason;
  const auto failed = std::exchange(awaited_, {});
  lock.unlock();
  for (const auto& [number, each] : failed)
    if (each.done)
      each.done(reason);
}

result<std::shared_ptr<const catalogue>> host_link::offer() const {
  const std::lock_guard lock{mutex_};
  return offer_;
}

result<std::uint64_t> host_link::send(byte_buffer payload, std::uint64_t cost, reply_handler done) {
  std::unique_lock lock{mutex_};
  TOWPATH_CHECK(offer_);
  if (awaited_.size() == max_awaited)
    return fail(errc::overloaded, "{} requests are unanswered", max_awaited);
  const auto number = ++last_number_;
  awaited_.emplace(number, awaited{cost, clock_(), std::move(done)});
  own_load_ += cost;
  lock.unlock();
  const auto sent = path_->send(channel_, {frame_kind::request, number, std::move(payload)});
  if (sent)
    return number;
  lock.lock();
  // If it is gone, the link has failed and told the handler.
  if (awaited_.erase(number) == 0)
    return number;
  own_load_ -= cost;
  return sent.error();
}

void host_link::withdraw(std::uint64_t number) {
  std::unique_lock lock{mutex_};
  const auto found = awaited_.find(number);
  if (found == awaited_.end())
    return;
  found->second.done = nullptr;
  lock.unlock();
  static_cast<void>(path_->send(channel_, {frame_kind::notice, number}));
}

std::uint64_t host_link::load(time_point now) const {
  return own_load_ + (now < heard_at_.load() + report_lifetime ? others_load_.load() : 0);
}

void host_link::mark_late(std::uint64_t number, time_point now) {
  const std::lock_guard lock{mutex_};
  if (awaited_.contains(number))
    late_since_ = std::min(late_since_.load(), now);
}

void host_link::on_reply(frame content) {
  const auto now = clock_();
  const auto reply = decode_reply(content.payload);
  std::unique_lock lock{mutex_};
  const auto entry = awaited_.extract(content.call);
  if (entry.empty())
    return;
  const auto& [cost, sent, done] = entry.mapped();
  const auto own = own_load_ -= cost;
  others_load_ = reply.backlog - std::min<std::uint64_t>(reply.backlog, own);
  heard_at_ = now;
  late_since_ = never;
  if (reply.rows) {
    ++answered_;
    const std::uint64_t old = time_per_cost_;
    const std::uint64_t taken = (now - sent).count() / cost + 1;
    // The sample is capped, or one freeze of the host would put off hedging for many calls.
    time_per_cost_ =
        old == 0 ? taken : (old * smoothing + std::min(taken, smoothing * old)) / (smoothing + 1);
  }
  lock.unlock();
  if (done)
    done(std::move(content.payload));
}

} // namespace towpath::detail::experts
