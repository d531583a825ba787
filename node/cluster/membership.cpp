#include <towpath/node/cluster/membership.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/version.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr duration dial_timeout = 2s;
constexpr backoff redial{100ms, 1s};
constexpr duration longest_absence = 10min;
constexpr duration recheck_interval = 1s;
constexpr std::size_t max_contacts = 1024;
constexpr std::size_t max_address_bytes = 300;

// Hellos spread addresses at once. Some heartbeats do too, for two nodes that missed each other.
constexpr std::uint64_t heartbeats_per_list = 8;

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address.starts_with("[::1]");
}

} // namespace

status check_peer_version(std::uint16_t version, std::uint16_t oldest) {
  return check_version("cluster", {oldest, version}, {oldest_peer_version, peer_version});
}

void membership::set_seeds(const std::set<std::string>& addresses, time_point now) {
  for (const auto& address : addresses)
    learn(address, now);
  for (auto& [address, each] : contacts_) {
    each.is_seed = addresses.contains(address);
    each.is_withdrawn = each.is_withdrawn && !each.is_seed;
  }
}

void membership::withdraw(const std::string& address) {
  if (const auto found = contacts_.find(address); found != contacts_.end())
    found->second.is_withdrawn = true;
}

void membership::on_checked(const member& asked, const result<incarnation>& found, time_point now) {
  const auto channel = channels_.find(asked.link);
  if (channel == channels_.end() || !channel->second.peer)
    return;
  if (found && *found == asked.id)
    return;
  const bool is_taken = found || asked.address == address_ ||
                        std::ranges::count(member_addresses(), asked.address) > 1;
  // A member that is only busy gets a second chance.
  if (auto& state = channel->second; !is_taken && !std::exchange(state.failed_a_check, true)) {
    state.check_at = now + recheck_interval;
    return;
  }
  note_warning(
      "member_address", asked.address,
      fmt::format("a member {}, so its blocks cannot be read; give each node an address of "
                  "its own that the others can reach, with --advertise",
                  is_taken ? "advertises the same address " + asked.address + " as another node"
                           : "cannot be reached at the address that it advertises (" +
                                 found.error().message + ')'));
}

void membership::learn(const std::string& address, time_point now) {
  if (address == address_ || address.size() > max_address_bytes ||
      (contacts_.size() >= max_contacts && !contacts_.contains(address)))
    return;
  auto found = contacts_.find(address);
  if (found == contacts_.end())
    found =
        contacts_.emplace(address, contact{peer_link{{{address}, {"tcp"}, dial_timeout, redial}}})
            .first;
  found->second.forget_at = now + longest_absence;
}

bool membership::is_present(const contact& each) const {
  return each.id == self_ || links_.contains(each.id);
}

bool membership::on_reached(const std::string& address, incarnation found) {
  auto& each = contacts_.at(address);
  each.id = found;
  if (is_present(each))
    each.link.on_opened();
  return !each.link.is_open();
}

void membership::on_dialed(const std::string& address, const result<channel_id>& channel,
                           time_point now) {
  if (channel)
    channels_[*channel] = {address, now};
  else
    on_failed(address, channel.error(), now);
}

void membership::on_failed(const std::string& address, const error& reason, time_point now) {
  auto& each = contacts_.at(address);
  if (is_present(each))
    return each.link.on_opened();
  if (const auto& before = each.link.failure(); !before || before->message != reason.message)
    log(log_level::warning, "cannot join {}: {}", address, reason.message);
  each.tried = true;
  each.link.on_failed(reason, now);
}

void membership::on_opened(channel_id channel, time_point now) {
  auto& state = channels_[channel];
  state.heard = now;
  wire_writer write;
  write(peer_version, oldest_peer_version, self_, channel, address_, member_addresses(),
        greeting_());
  effects_.frames.push_back({channel, {frame_kind::notice, hello_topic, write.take()}});
}

bool membership::on_frame(channel_id channel, const frame& received, time_point now) {
  const auto found = channels_.find(channel);
  if (found == channels_.end() || found->second.spare)
    return false;
  found->second.heard = now;
  if (!found->second.peer) {
    if (const auto greeted = on_hello(channel, received, now); !greeted)
      drop(channel, greeted.error(), now);
  } else if (received.call == heartbeat_topic) {
    std::vector<std::string> addresses;
    wire_reader{received.payload}(addresses);
    for (const auto& address : addresses)
      learn(address, now);
  } else {
    return received.call >= first_service_topic;
  }
  return false;
}

status membership::on_hello(channel_id channel, const frame& received, time_point now) {
  wire_reader read{received.payload};
  std::uint16_t version = 0;
  std::uint16_t oldest = 0;
  read(version, oldest);
  TOWPATH_CHECK(check_peer_version(version, oldest));
  member peer{channel};
  channel_id their_number{};
  std::vector<std::string> addresses;
  byte_buffer greeting;
  read(peer.id, their_number, peer.address, addresses, greeting);
  if (received.call != hello_topic || !read.ok() || peer.id == self_ || peer.id == incarnation{})
    return fail(errc::protocol, "its hello is malformed");

  auto& state = channels_.at(channel);
  state.rank = state.dialed.empty() ? std::pair{peer.id, their_number} : std::pair{self_, channel};
  addresses.push_back(peer.address);
  for (const auto& address : addresses)
    learn(address, now);
  for (auto& [address, each] : contacts_)
    if (address == peer.address || address == state.dialed) {
      each.id = peer.id;
      each.tried = true;
      if (address == state.dialed || each.link.is_waiting())
        each.link.on_opened();
    }
  if (state.dialed != peer.address)
    state.check_at = now + heartbeat_interval;
  state.dialed.clear();

  const auto earlier = links_.find(peer.id);
  if (earlier == links_.end()) {
    log(log_level::info, "{} has joined", peer.address);
    if (is_loopback(address_) != is_loopback(peer.address))
      log(log_level::warning,
          "of {} and {}, one is on loopback, where other machines cannot read its blocks; see "
          "--listen",
          address_, peer.address);
  } else {
    auto& other = channels_.at(earlier->second);
    // It closes a little later, so that the peer does not lose us before it has seen both.
    auto& loser = other.rank < state.rank ? state : other;
    loser.peer.reset();
    loser.spare = true;
    loser.heard = now - longest_silence + heartbeat_interval;
    if (state.spare)
      return {};
  }
  links_[peer.id] = channel;
  state.peer = std::move(peer);
  effects_.greetings.push_back({channel, std::move(greeting)});
  effects_.members_changed = true;
  return {};
}

void membership::on_closed(channel_id channel, const error& reason, time_point now) {
  if (channels_.contains(channel))
    drop(channel, reason, now);
}

void membership::drop(channel_id channel, const error& reason, time_point now) {
  const auto state = std::move(channels_.extract(channel).mapped());
  effects_.closes.push_back(channel);
  if (!state.dialed.empty())
    on_failed(state.dialed, reason, now);
  if (!state.peer)
    return;
  log(log_level::warning, "lost {}: {}", state.peer->address, reason.message);
  links_.erase(state.peer->id);
  effects_.members_changed = true;
  for (auto& [address, each] : contacts_)
    if (each.id == state.peer->id) {
      each.forget_at = now + longest_absence;
      if (each.link.is_open())
        each.link.on_failed({errc::peer_lost, reason.message}, now);
    }
}

void membership::advance(time_point now) {
  for (auto next = channels_.begin(); next != channels_.end();)
    if (const auto each = next++; now >= each->second.heard + longest_silence)
      drop(each->first,
           fail(errc::timeout, "it has been silent for {}{}", format_duration(longest_silence),
                each->second.peer ? "" : "; is a firewall in front of its data_port?"),
           now);
  if (now >= next_heartbeat_) {
    next_heartbeat_ = now + heartbeat_interval;
    wire_writer write;
    write(++heartbeats_ % heartbeats_per_list == 0 ? member_addresses()
                                                   : std::vector<std::string>{});
    const frame heartbeat{frame_kind::notice, heartbeat_topic, write.take()};
    for (const auto& [id, channel] : links_)
      effects_.frames.emplace_back(channel, heartbeat);
  }
  for (auto& [channel, state] : channels_)
    if (state.peer && now >= state.check_at) {
      state.check_at = never;
      effects_.checks.push_back(*state.peer);
    }
  std::erase_if(contacts_, [&](const auto& entry) {
    const auto& each = entry.second;
    return (each.is_withdrawn || now >= each.forget_at) && !each.is_seed && each.link.is_waiting();
  });
  for (auto& [address, each] : contacts_)
    if (auto attempt = each.link.advance(now))
      effects_.dials.push_back(std::move(*attempt));
}

time_point membership::next_wakeup() const {
  auto next = links_.empty() ? never : next_heartbeat_;
  for (const auto& [channel, state] : channels_)
    next = std::min(next, state.heard + longest_silence);
  for (const auto& [address, each] : contacts_)
    next = std::min(next, each.link.next_wakeup());
  return next;
}

std::vector<member> membership::members() const {
  std::vector<member> all;
  all.reserve(links_.size());
  for (const auto& [id, channel] : links_)
    all.push_back(*channels_.at(channel).peer);
  return all;
}

std::vector<std::string> membership::member_addresses() const {
  std::vector<std::string> addresses;
  for (auto& each : members())
    addresses.push_back(std::move(each.address));
  return addresses;
}

std::vector<std::pair<std::string, std::string>> membership::absent() const {
  std::vector<std::pair<std::string, std::string>> all;
  for (const auto& [address, each] : contacts_)
    if (const auto& failure = each.link.failure(); failure && !is_present(each))
      all.emplace_back(address, failure->message);
  return all;
}

bool membership::has_tried_all() const {
  return std::ranges::all_of(
      contacts_, [this](const auto& each) { return each.second.tried || is_present(each.second); });
}

} // namespace towpath
