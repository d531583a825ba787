#include <towpath/kv/client/link_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

constexpr duration quiet_before_ping = 1s;
constexpr duration longest_ping = 2s;
constexpr duration better_home_interval = 1s;
constexpr duration min_penalty = 1s;
constexpr duration max_penalty = 30s;

} // namespace

link_table::link_table(block_geometry geometry, std::vector<std::string> addresses)
    : geometry_(std::move(geometry)), addresses_(std::move(addresses)) {
  links_.emplace(no_node, link{client_session{geometry_}});
}

link_id link_table::connect(link_target target) {
  if (shut_)
    return no_node;
  const link_id id{++last_link_};
  links_.emplace(id, link{client_session{geometry_}, target});
  connects_.emplace_back(id, std::move(target));
  return id;
}

link_id link_table::home(time_point now) {
  if (home_ == no_node)
    return home_ = connect({addresses_});
  const auto in_use = std::ranges::find(addresses_, links_.at(home_).address);
  if (in_use != addresses_.begin() && in_use != addresses_.end() && better_home_ == no_node &&
      now >= try_better_at_)
    better_home_ = connect({{addresses_.begin(), in_use}});
  return home_;
}

link_id link_table::holder(incarnation id, const std::string& address) {
  const auto found = std::ranges::find_if(links_, [id](const auto& each) {
    return each.second.target.holder == id && !each.second.lost;
  });
  return found != links_.end() ? found->first : connect({{address}, id});
}

bool link_table::is_usable(incarnation holder, time_point now) const {
  const auto found = penalties_.find(holder);
  return found == penalties_.end() || now >= found->second.until;
}

bool link_table::may_be_pooled(link_id id) const {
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
  return "node " + (self.address.empty() ? join(self.target.addresses, " or ") : self.address);
}

void link_table::retire(link_id id) {
  links_.at(id).retired = id != no_node;
  home_ = home_ == id ? no_node : home_;
}

void link_table::on_opened(link_id id, const std::string& address, time_point now) {
  const auto found = links_.find(id);
  if (found == links_.end() || found->second.lost)
    return;
  found->second.address = address;
  penalties_.erase(found->second.target.holder);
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
    return on_closed(id, notice.error(), now);
  found->second.node = notice->node;
  on_members(id, std::move(notice->others), now);
}

void link_table::on_members(link_id id, std::vector<incarnation> members, time_point now) {
  first_outcome_ = first_outcome_.value_or(status{});
  const auto has_left = [&members](incarnation holder) {
    return holder != incarnation{} && std::ranges::count(members, holder) == 0;
  };
  if (id == home_) {
    for (auto& [other, each] : links_)
      if (has_left(each.target.holder))
        on_closed(other, fail(errc::peer_lost, "it has left the cluster"), now);
    std::erase_if(penalties_, [&](const auto& each) { return has_left(each.first); });
  }
  links_.at(id).members = std::move(members);
}

void link_table::on_closed(link_id id, const error& reason, time_point now) {
  const auto found = links_.find(id);
  if (found == links_.end() || std::exchange(found->second.lost, true))
    return;
  auto& self = found->second;
  first_outcome_ = first_outcome_.value_or(reason);
  self.session.on_lost(fail(errc::peer_lost, "lost {}: {}", name_of(id), reason.message));
  retire(id);
  if (id == better_home_) {
    better_home_ = no_node;
    try_better_at_ = now + better_home_interval;
  }
  if (self.target.holder != incarnation{}) {
    auto& [until, length] = penalties_[self.target.holder];
    length = std::clamp(2 * length, min_penalty, max_penalty);
    until = now + length;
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
      on_closed(id, fail(errc::timeout, "it does not answer"), now);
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
    next = std::min({next, each.session.next_wakeup(), each.ping_at, each.give_up_at});
  return next;
}

link_table::effects link_table::take_effects(time_point now) {
  effects all{std::exchange(connects_, {})};
  for (auto next = links_.begin(); next != links_.end();) {
    auto& [id, each] = *next;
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
    const bool has_other = each.target.holder != incarnation{} || addresses_.size() > 1;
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
