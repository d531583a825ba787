#include <towpath/transports/rdma/session.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/warnings.hpp>

namespace towpath::rdma {
namespace {

constexpr auto shutdown_time = std::chrono::milliseconds{500};
constexpr std::size_t max_unread_messages = 8 * max_cards;

} // namespace

session::session(const card_list& cards, transport& side, channel_id channel, poller events,
                 std::optional<remote_arena> exported)
    : side_(side), channel_(channel), link_(std::move(events), exported.has_value()) {
  const rail_keeper::context ours{cards, link_, std::bind_front(&session::tell, this)};
  keeper_ = exported ? make_rail_host(ours, std::move(*exported)) : make_rail_dialer(ours);
}

void session::on_side_frame(const frame& content) {
  auto message = side_message::decode(content);
  if (!message || message->verb == side_verb::broken)
    return end(message ? message->failure : message.error());
  const std::lock_guard lock{mutex_};
  if (mail_.size() < max_unread_messages)
    mail_.push_back(std::move(*message));
  link_.interrupt();
}

void session::on_side_closed(const error& reason) {
  peer_has_gone_ = true;
  end(reason);
}

void session::end(const error& reason) {
  const std::lock_guard lock{mutex_};
  if (!ended_)
    ended_ = reason;
  link_.interrupt();
}

bool session::is_open() {
  const std::lock_guard lock{mutex_};
  return has_opened_ && !ended_;
}

error session::run(const std::function<void()>& opened, const std::function<void(frame)>& deliver) {
  const auto outcome = guarded([&] {
    auto going = turn(opened, deliver);
    while (going)
      going = turn(opened, deliver);
    end(going.error());
    if (has_opened_)
      finish_sending(deliver);
    return going;
  });
  end(outcome.error());
  std::unique_lock lock{mutex_};
  auto reason = ended_.value_or(outcome.error());
  lock.unlock();
  if (reason.code == errc::io || reason.code == errc::unreachable)
    static_cast<void>(tell({.verb = side_verb::broken, .failure = reason}));
  link_.shut(reason);
  return reason;
}

status session::turn(const std::function<void()>& opened,
                     const std::function<void(frame)>& deliver) {
  std::unique_lock lock{mutex_};
  const auto ended = ended_;
  const auto mail = std::exchange(mail_, {});
  lock.unlock();
  if (ended)
    return *ended;
  for (const auto& message : mail)
    TOWPATH_CHECK(keeper_->on_message(message, steady_clock::now()));
  TOWPATH_TRY(deadline, keeper_->advance(steady_clock::now()));
  auto news = link_.serve(deadline);
  for (const auto id : news.proven)
    keeper_->on_proven(id);
  if (!news.proven.empty() && !has_opened_.exchange(true))
    opened();
  for (auto& content : news.frames)
    deliver(std::move(content));
  if (news.broken)
    return *news.broken;
  for (const auto& lost : news.lost) {
    if (lost.had_worked)
      note_warning(
          "rdma_card_down", lost.card,
          fmt::format("RDMA goes on without a link of {}: {}", lost.card, lost.reason.message));
    TOWPATH_CHECK(keeper_->on_lost(lost, steady_clock::now()));
  }
  return {};
}

/// A last reply may be on its way out, or in.
void session::finish_sending(const std::function<void(frame)>& deliver) {
  const auto limit = steady_clock::now() + shutdown_time;
  for (auto deadline = time_point{};; deadline = limit) {
    auto news = link_.serve(deadline);
    for (auto& content : news.frames)
      deliver(std::move(content));
    if (!link_.is_sending() || peer_has_gone_ || steady_clock::now() >= limit)
      return;
  }
}

status session::tell(const side_message& message) {
  return side_.send(channel_, message.encode());
}

} // namespace towpath::rdma
