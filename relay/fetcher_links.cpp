// How the fetcher connects to its senders, falls back to a worse path, and returns to a better one.

#include <towpath/relay/fetcher.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

using namespace std::chrono_literals;

// NCCL may take this long to open a channel.
constexpr duration open_timeout = 30s;
constexpr duration ticket_timeout = 5s;

// A path that fails this soon after our return to it has not recovered.
constexpr duration time_to_recover = 5min;

} // namespace

fetcher::peer& fetcher::reach(const peer_key& key) {
  auto found = peers_.find(key);
  if (found == peers_.end()) {
    found = peers_.emplace(key, peer{peer_link{{{key.first}, path_names_, open_timeout}}}).first;
    connecting_.insert(key);
  }
  if (const auto& search = found->second.search; search && search->next_wakeup() <= host_.time())
    searching_.insert(key);
  return found->second;
}

void fetcher::advance(time_point now) {
  for (auto next = connecting_.begin(); next != connecting_.end();)
    connect(peer_key{*next++}, now);
  for (auto next = searching_.begin(); next != searching_.end();)
    advance_search(peer_key{*next++}, now);
}

time_point fetcher::next_wakeup() const {
  auto next = never;
  for (const auto& key : connecting_)
    next = std::min(next, peers_.at(key).connection.next_wakeup());
  for (const auto& key : searching_)
    next = std::min(next, peers_.at(key).search->next_wakeup());
  return next;
}

void fetcher::connect(const peer_key& key, time_point now) {
  auto& sender = peers_.at(key);
  auto& connection = sender.connection;
  if (sender.link && now >= connection.next_wakeup())
    drop(*std::exchange(sender.link, std::nullopt));
  // One that is falling back goes on, so that its next get does not wait for the dead path.
  if (!sender.link && sender.gets.empty() && connection.is_waiting() &&
      connection.transport_index() == 0 && sender.spares.empty()) {
    connecting_.erase(key);
    peers_.erase(key);
    return;
  }
  const auto attempt = connection.advance(now);
  if (!attempt)
    return;
  if (const auto spare = sender.spares.extract(connection.transport_index())) {
    sender.link = spare.mapped();
    return on_connected(key);
  }
  host_.connect(attempt->address, {control::service::relay, key.second, attempt->transport},
                connection.transport_index(), ticket_timeout,
                [this, key](const result<link_id>& link) { on_dialed(key, link); });
}

void fetcher::on_dialed(const peer_key& key, const result<link_id>& link) {
  if (!link)
    return on_attempt_failed(key, link.error(), link.error().code == errc::no_capable_backend);
  auto& sender = peers_.at(key);
  sender.connection.on_ticket(host_.time());
  sender.link = *link;
  links_.emplace(*link, key);
}

/// Once every path has been tried, only a sender that is silent is worth another round.
void fetcher::on_attempt_failed(const peer_key& key, const error& reason, bool path_failed) {
  auto& sender = peers_.at(key);
  const auto now = host_.time();
  sender.connection.on_failed(reason, now);
  if (sender.connection.next_wakeup() <= now)
    return;
  if (path_failed)
    fail_peer(key, {errc::unreachable, sender.connection.failure()->message});
  else if (reason.code != errc::timeout)
    fail_peer(key, reason);
}

void fetcher::fail_peer(const peer_key& key, const error& reason) {
  end_search(key);
  connecting_.erase(key);
  const auto failed = peers_.extract(key);
  for (const auto id : failed.mapped().gets)
    stop(gets_.at(id), reason);
  for (const auto& [path, spare] : failed.mapped().spares)
    drop(spare);
}

void fetcher::drop(link_id link) {
  host_.close(link);
  if (const auto dropped = links_.extract(link))
    leave(link, dropped.mapped());
}

void fetcher::on_opened(link_id link) {
  const auto key = links_.at(link);
  say_alive(link);
  join(link);
  if (peers_.at(key).search_link == link)
    take_better_path(key);
  else
    on_connected(key);
}

void fetcher::on_connected(const peer_key& key) {
  auto& sender = peers_.at(key);
  const auto now = host_.time();
  sender.connection.on_opened();
  connecting_.erase(key);
  const auto returned_at = std::exchange(sender.returned_at, std::nullopt);
  const bool has_relapsed = returned_at && now - *returned_at < time_to_recover;
  if (!has_relapsed)
    sender.relapses.reset();
  sender.search = sender.connection.better(has_relapsed ? now + sender.relapses.next() : now);
  sender.search_number = ++last_search_;
  if (sender.search)
    note_warning("slower_transport", key.first, sender.connection.describe_fallback());
  for (const auto id : std::set{sender.gets})
    if (auto& work = gets_.at(id); !work.pull && !work.link)
      open(work);
}

void fetcher::say_alive(link_id link) {
  host_.post_frame(link, {frame_kind::notice, 0, encode(request{.wanted = verb::alive})});
}

void fetcher::on_closed(link_id link, const error& reason) {
  const auto key = links_.extract(link).mapped();
  leave(link, key);
  auto& sender = peers_.at(key);
  if (sender.search_link == link) {
    sender.search_link.reset();
    return sender.search->on_failed(reason, host_.time());
  }
  if (sender.link != link) {
    sender.spares.erase(link.path);
    return restart_gets(sender, link, reason);
  }
  sender.link.reset();
  if (!sender.connection.is_open())
    return on_attempt_failed(key, reason, true);
  if (reason.code != errc::io && reason.code != errc::unreachable)
    return fail_peer(key,
                     fail(errc::peer_lost, "lost the sender at {}: {}", key.first, reason.message));
  end_search(key);
  connecting_.insert(key);
  restart_gets(sender, link, reason);
  if (reason.code == errc::io)
    return sender.connection.on_failed(reason, host_.time());
  log(log_level::warning, "the {} path to {} has failed: {}", path_names_[link.path], key.first,
      reason.message);
  on_attempt_failed(key, reason, true);
}

void fetcher::advance_search(const peer_key& key, time_point now) {
  auto& sender = peers_.at(key);
  auto& search = *sender.search;
  if (sender.search_link && now >= search.next_wakeup())
    drop(*std::exchange(sender.search_link, std::nullopt));
  if (const auto attempt = search.advance(now))
    host_.connect(attempt->address, {control::service::relay, key.second, attempt->transport},
                  search.transport_index(), ticket_timeout,
                  [this, key, number = sender.search_number](const result<link_id>& link) {
                    on_search_dialed(key, number, link);
                  });
  else if (search.is_waiting())
    searching_.erase(key);
}

void fetcher::on_search_dialed(const peer_key& key, std::uint64_t number,
                               const result<link_id>& link) {
  const auto found = peers_.find(key);
  if (found == peers_.end() || !found->second.search || found->second.search_number != number) {
    if (link)
      host_.close(*link);
    return;
  }
  auto& sender = found->second;
  if (!link)
    return sender.search->on_failed(link.error(), host_.time());
  sender.search->on_ticket(host_.time());
  sender.search_link = *link;
  links_.emplace(*link, key);
}

void fetcher::take_better_path(const peer_key& key) {
  auto& sender = peers_.at(key);
  sender.spares.emplace(sender.link->path, *sender.link);
  sender.link = std::exchange(sender.search_link, std::nullopt);
  sender.connection = std::move(*sender.search);
  end_search(key);
  sender.connection.on_opened();
  sender.returned_at = host_.time();
  sender.search = sender.connection.better(host_.time());
  sender.search_number = ++last_search_;
  log(log_level::info, "the {} path to {} works again", sender.connection.transport(), key.first);
}

void fetcher::end_search(const peer_key& key) {
  auto& sender = peers_.at(key);
  if (sender.search_link)
    drop(*std::exchange(sender.search_link, std::nullopt));
  sender.search.reset();
  searching_.erase(key);
}

} // namespace towpath::detail::relay
