#include <towpath/kv/leader/placement/placement.hpp>

#include <towpath/core/log.hpp>

namespace towpath::kv {
namespace {

// For this long after a handover, a client may still believe that its sender is the only holder.
constexpr duration handover_shadow = std::chrono::seconds{2};

} // namespace

struct placement::handler {
  placement& self;
  neighbour& from;
  time_point now;

  void operator()(const peers::report& content) const {
    const bool is_first = !from.report;
    from.report = content;
    from.reported_at = now;
    if (is_first)
      self.add_up_capacities();
  }

  void operator()(peers::offer& content) const {
    if (self.takes_blocks_)
      self.intake_.on_offer(from.who, std::move(content), now);
    else
      self.answers_.emplace_back(from.who.link, peers::kept{content.number});
  }

  void operator()(const peers::copied& content) const {
    self.offers_.on_copied(from.who.link, content, now);
  }
  void operator()(const peers::confirm& content) const {
    self.intake_.on_confirm(from.who.link, content);
  }
  void operator()(const peers::kept& content) const {
    self.offers_.on_kept(from.who.link, content, now);
  }

  void operator()(const peers::drop& content) const {
    auto& memory = self.tiers_.memory();
    for (const auto& key : content.keys)
      if (content.was_removed != 0) {
        self.tiers_.remove(key, miss_reason::purged);
      } else if (const auto block = memory.find(key); memory.state(block) == block_state::whole) {
        self.tiers_.give_away(block);
        ++self.counters_.dropped_copies;
      }
  }

  void operator()(const peers::branch& content) const {
    if (self.takes_blocks_)
      self.hot_.on_branch(from.who.link, content, now);
  }

  void operator()(const peers::stopped& content) const {
    self.tiers_.note_stop(content.keys, content.reason);
  }
};

placement::placement(const leader_config& config, tier_stack& tiers, const purges& purged,
                     outbox& out, directory& holders, hit_figures& figures)
    : tiers_(tiers), directory_(holders), figures_(figures),
      offers_(config, tiers, members_, out, counters_),
      intake_(config, tiers, purged, out, members_, counters_,
              [this](channel_id link, peers::kept content) {
                answers_.emplace_back(link, std::move(content));
              }),
      evacuation_(config, tiers, members_, offers_) {}

void placement::set_members(const std::vector<member>& others, time_point now) {
  const auto report = own_report();
  for (const auto& each : others)
    if (members_.find(each.link) == nullptr)
      members_.send(each.link, report);
  for (const auto link : members_.set_members(others)) {
    hot_.on_member_lost(link);
    offers_.on_member_lost(link, now);
    intake_.on_member_lost(link);
    // What it has written to a shared tier can now be reached only there.
    for (auto& tier : tiers_.slow())
      if (tier.is_shared())
        tier.refresh_soon();
  }
  add_up_capacities();
  if (others.size() <= directory::max_observers)
    for (std::size_t tier = 0; tier < tiers_.count(); ++tier)
      tiers_.index_of(tier).policy().on_cluster_size(others.size() + 1);
}

void placement::add_up_capacities() {
  std::uint64_t bytes = 0;
  if (members_.all().size() < directory::max_observers && !figures_.own_capacity().is_shared)
    for (const auto& [link, each] : members_.all())
      bytes += each.report ? each.report->own_tier_bytes : 0;
  figures_.set_members_capacity(bytes);
}

void placement::on_message(const peer_message& received, time_point now) {
  auto content = peers::decode_message(received.payload);
  if (!content)
    return log(log_level::warning, "from a member: {}", content.error().message);
  if (auto* from = members_.find(received.link))
    std::visit(handler{*this, *from, now}, *content);
}

void placement::on_located(std::uint64_t number, location_list locations, time_point now) {
  if (offers_.contains(number))
    offers_.on_located(number, std::move(locations));
  else
    intake_.on_located(number, std::move(locations), now);
}

void placement::on_holders_found(std::span<const block_key> keys, const locate_reply& answer,
                                 time_point now) {
  if (takes_blocks_)
    hot_.on_located(keys, answer, now);
}

void placement::on_removed(std::span<const block_key> keys, time_point now) {
  for (const auto& [link, each] : members_.all())
    if (each.offers != 0 || now < each.handed_at + handover_shadow)
      members_.send(link, peers::drop{1, {keys.begin(), keys.end()}});
}

void placement::on_stop(const stop_notice& report) {
  if (members_.all().size() < directory::max_observers)
    for (const auto& [link, each] : members_.all())
      if (each.report)
        members_.send(link, peers::stopped{report.reason, report.keys});
}

void placement::refuse_blocks() {
  overflow_.stop();
  if (!std::exchange(takes_blocks_, false))
    return;
  has_news_ = true;
  report_at_ = {};
}

void placement::begin_evacuation(time_point deadline, std::function<void()> done, time_point now) {
  refuse_blocks();
  evacuation_.begin(deadline, std::move(done), now);
}

peers::report placement::own_report() const {
  const auto& memory = tiers_.memory();
  const auto [bytes, is_shared] = figures_.own_capacity();
  return {memory.capacity(), memory.capacity() - memory.used_bytes(), is_shared ? 0 : bytes,
          tiers_.idle().median(), takes_blocks_ ? 1U : 0U};
}

void placement::advance(time_point now) {
  offers_.advance(now);
  intake_.advance(now);
  hot_.advance(now);
  if (has_news_ && now >= report_at_ && !members_.all().empty()) {
    has_news_ = false;
    report_at_ = now + members_.report_interval();
    const auto report = own_report();
    for (const auto& [link, each] : members_.all())
      members_.send(link, report);
  }
}

void placement::send_answers(time_point now) {
  for (auto& each : std::exchange(answers_, {}))
    directory_.when_announced(
        [this, answer = std::move(each)] {
          // The sender's next offer should go by the room that is left now.
          members_.send(answer.first, own_report());
          members_.send(answer.first, answer.second);
        },
        now);
}

time_point placement::next_wakeup() const {
  return std::min({offers_.next_wakeup(), intake_.next_wakeup(), hot_.next_wakeup(),
                   has_news_ && !members_.all().empty() ? report_at_ : never});
}

void placement::audit(std::map<block_id, std::uint32_t>& holds) const {
  offers_.audit(holds);
  intake_.audit(holds);
}

} // namespace towpath::kv
