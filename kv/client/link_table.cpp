#include <towpath/kv/client/link_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

constexpr duration quiet_before_ping = 1s;
constexpr duration longest_ping = 2s;
constexpr duration better_home_interval = 1s;

// For each address, when there are others to try or a miss will do.
constexpr duration short_connect_timeout = 2s;

} // namespace

link_table::link_table(block_geometry geometry, link_settings settings)
    : geometry_(std::move(geometry)), settings_(std::move(settings)) {
  links_.emplace(no_node, link{client_session{geometry_}});
}

link_id link_table::connect(std::vector<std::string> addresses, incarnation holder) {
  if (shut_)
    return no_node;
  const auto& required = settings_.required;
  const bool is_home = holder == incarnation{};
  // Another node is most likely on another machine, so requiring shm means our own.
  const bool takes_any = required.empty() || (!is_home && required == "shm");
  const auto timeout = is_home && addresses.size() == 1
                           ? settings_.connect_timeout
                           : std::min(settings_.connect_timeout, short_connect_timeout);
  const link_id id{++last_link_};
  links_.emplace(
      id, link{client_session{geometry_}, holder, join(addresses, " or "),
               peer_link{{addresses, takes_any ? settings_.transports : std::vector{required},
                          timeout}}});
  return id;
}

void link_table::look_for_better(link_id id, time_point now) {
  const auto& self = links_.at(id);
  auto search = self.dialing->better(now);
  if (!search)
    return;
  note_warning("slower_transport", self.address, self.dialing->describe_fallback());
  links_.emplace(link_id{++last_link_}, link{.session = client_session{geometry_},
                                             .holder = self.holder,
                                             .candidates = self.address,
                                             .dialing = std::move(search),
                                             .replaces = id});
}

/// A session cannot outlive its channel, so a link has one round of attempts. One that is to
/// replace another has no calls yet, and goes on for as long as the other is in use.
void link_table::dial(link_id id, link& self, time_point now, effects& into) {
  if (!self.dialing || self.lost || self.dialing->is_open())
    return;
  const bool is_search = self.replaces != no_node;
  if (is_search && !is_in_use(self.replaces)) {
    self.lost = true;
    return;
  }
  const auto is_spent = [&] { return !is_search && self.dialing->failure(); };
  if (auto attempt = is_spent() ? std::nullopt : self.dialing->advance(now))
    into.dials.push_back({id, std::move(*attempt), self.holder});
  else if (is_spent())
    lose(id, *self.dialing->failure(), now);
}

bool link_table::is_in_use(link_id id) const {
  const auto found = links_.find(id);
  return found != links_.end() && !found->second.retired;
}

link_id link_table::home(time_point now) {
  const auto& addresses = settings_.addresses;
  if (home_ == no_node)
    return home_ = connect(addresses);
  const auto in_use = std::ranges::find(addresses, links_.at(home_).address);
  if (in_use != addresses.begin() && in_use != addresses.end() && better_home_ == no_node &&
      now >= try_better_at_)
    better_home_ = connect({addresses.begin(), in_use});
  return home_;
}

link_id link_table::holder(incarnation id, const std::string& address) {
  const auto found = std::ranges::find_if(links_, [id](const auto& each) {
    const link& self = each.second;
    return self.holder == id && !self.lost && !self.replaced && self.replaces == no_node;
  });
  return found != links_.end() ? found->first : connect({address}, id);
}

bool link_table::is_usable(incarnation holder, time_point now) const {
  const auto found = penalties_.find(holder);
  return found == penalties_.end() || now >= found->second.until;
}

bool link_table::may_have_members(link_id id) const {
  const auto& members = links_.at(id).members;
  return !members || !members->empty();
}

client_session* link_table::session(link_id id) {
  const auto found = links_.find(id);
  return found == links_.end() ? nullptr : &found->second.session;
}

bool link_table::was_open(link_id id) const {
  return !links_.at(id).address.empty();
}

std::pair<std::string, incarnation> link_table::peer_of(link_id id) const {
  return {links_.at(id).address, links_.at(id).node};
}

std::string link_table::name_of(link_id id) const {
  const auto& self = links_.at(id);
  return "node " + (self.address.empty() ? self.candidates : self.address);
}

void link_table::retire(link_id id) {
  links_.at(id).retired = id != no_node;
  home_ = home_ == id ? no_node : home_;
}

bool link_table::is_current(link_id id, std::uint64_t attempt) const {
  const auto found = links_.find(id);
  return found != links_.end() && !found->second.lost && found->second.dialing->is_current(attempt);
}

void link_table::on_ticket(link_id id, time_point now) {
  links_.at(id).dialing->on_ticket(now);
}

void link_table::on_opened(link_id id, time_point now) {
  auto& self = links_.at(id);
  self.dialing->on_opened();
  self.address = self.dialing->address();
  if (!first_outcome_)
    self.give_up_at = deadline_after(now, settings_.connect_timeout);
  penalties_.erase(self.holder);
  if (const auto old = std::exchange(self.replaces, no_node); old != no_node) {
    self.lost = !is_in_use(old);
    if (self.lost)
      return;
    home_ = home_ == old ? id : home_;
    links_.at(old).replaced = true;
    retire(old);
  }
  look_for_better(id, now);
  if (id != better_home_)
    return;
  retire(home_);
  home_ = std::exchange(better_home_, no_node);
  try_better_at_ = now + better_home_interval;
}

void link_table::on_frame(link_id id, const frame& received, time_point now) {
  const auto found = links_.find(id);
  if (found == links_.end())
    return;
  found->second.ping_at = found->second.give_up_at = never;
  if (received.kind != frame_kind::notice)
    return found->second.session.on_frame(received, now);
  auto notice = decode_members_notice(received.payload);
  if (!notice)
    return lose(id, notice.error(), now);
  found->second.node = notice->node;
  found->second.session.on_members(*notice);
  on_members(id, std::move(notice->others), now);
}

void link_table::on_members(link_id id, std::vector<incarnation> members, time_point now) {
  first_outcome_ = first_outcome_.value_or(status{});
  const auto has_left = [&members](incarnation holder) {
    return holder != incarnation{} && std::ranges::count(members, holder) == 0;
  };
  if (id == home_) {
    for (auto& [other, each] : links_)
      if (has_left(each.holder))
        lose(other, fail(errc::peer_lost, "it has left the cluster"), now);
    std::erase_if(penalties_, [&](const auto& each) { return has_left(each.first); });
  }
  links_.at(id).members = std::move(members);
}

void link_table::on_closed(link_id id, const error& reason, time_point now) {
  if (auto& dialing = *links_.at(id).dialing; dialing.is_open())
    lose(id, reason, now);
  else
    dialing.on_failed(reason, now);
}

void link_table::lose(link_id id, const error& reason, time_point now) {
  const auto found = links_.find(id);
  if (found == links_.end() || std::exchange(found->second.lost, true))
    return;
  auto& self = found->second;
  // The calls that this fails end as misses, or start again, so nothing else would show it.
  if (self.holder != incarnation{} && !self.session.idle())
    note_warning("holder_lost", self.candidates,
                 fmt::format("cannot read from {}, so its blocks are misses: {}", name_of(id),
                             reason.message));
  else if (id == home_ && settings_.addresses.size() > 1 && !self.address.empty())
    note_warning(
        "node_lost", self.address,
        fmt::format("lost {}, and will try the other addresses: {}", name_of(id), reason.message));
  first_outcome_ = first_outcome_.value_or(reason);
  self.session.on_lost(fail(errc::peer_lost, "lost {}: {}", name_of(id), reason.message));
  retire(id);
  if (id == better_home_) {
    better_home_ = no_node;
    try_better_at_ = now + better_home_interval;
  }
  if (self.holder != incarnation{}) {
    auto& [until, length] = penalties_[self.holder];
    until = now + length.next();
  }
}

void link_table::shut(const error& reason) {
  shut_ = true;
  home_ = better_home_ = no_node;
  for (auto& [id, each] : links_) {
    each.lost = true;
    each.session.on_lost(reason);
  }
}

void link_table::advance(time_point now) {
  for (auto& [id, each] : links_) {
    each.session.advance(now);
    if (now >= each.give_up_at) {
      each.give_up_at = never;
      lose(id,
           fail(errc::timeout, "{}",
                first_outcome_ ? "it does not answer"
                               : "the node opened a channel, but does not answer on it"),
           now);
    } else if (now >= each.ping_at) {
      each.ping_at = never;
      each.give_up_at = now + longest_ping;
      each.session.submit({.timeout = 2 * longest_ping}, now);
    }
  }
}

time_point link_table::next_wakeup() const {
  auto next = never;
  for (const auto& [id, each] : links_)
    next = std::min({next, each.session.next_wakeup(), each.ping_at, each.give_up_at,
                     each.dialing && !each.lost ? each.dialing->next_wakeup() : never});
  return next;
}

link_table::effects link_table::take_effects(time_point now) {
  effects all;
  for (auto next = links_.begin(); next != links_.end();) {
    auto& [id, each] = *next;
    dial(id, each, now, all);
    auto own = each.session.take_effects();
    const bool is_open = !each.address.empty() && !each.lost;
    std::ranges::move(own.frames, std::back_inserter(each.unsent));
    if (is_open)
      for (auto& content : std::exchange(each.unsent, {}))
        all.frames.emplace_back(id, std::move(content));
    for (auto& order : own.transfers)
      all.transfers.emplace_back(id, std::move(order));
    for (auto& ended : own.endings)
      all.endings.emplace_back(id, std::move(ended));

    // With nowhere else to go, a silent node is better waited for.
    const bool has_other = each.holder != incarnation{} || settings_.addresses.size() > 1;
    if (is_open && has_other && !each.session.idle() && each.give_up_at == never)
      each.ping_at = std::min(each.ping_at, now + quiet_before_ping);
    if (id == no_node || !each.session.idle() || !own.endings.empty() ||
        !(each.lost || (each.retired && !each.session.holds_leases()))) {
      ++next;
      continue;
    }
    past_round_trips_ += each.session.round_trips();
    all.closes.push_back(id);
    next = links_.erase(next);
  }
  return all;
}

std::uint64_t link_table::round_trips() const {
  auto total = past_round_trips_;
  for (const auto& [id, each] : links_)
    total += each.session.round_trips();
  return total;
}

} // namespace towpath::kv
