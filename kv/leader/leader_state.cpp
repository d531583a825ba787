#include <towpath/kv/leader/leader_state.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/os/memory_reserve.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/warnings.hpp>

#include <algorithm>

namespace towpath::kv {
namespace {

using namespace std::chrono_literals;

error node_is_stopping() {
  return fail(errc::peer_lost, "the node is stopping");
}

} // namespace

/// A `protocol` error from `handle` closes the channel. Any other error is the call's answer.
struct leader_state::dispatcher {
  leader_state& self;
  call_id call;
  time_point now;

  template <class Request>
  status operator()(Request& wanted) {
    std::string_view request_id;
    if constexpr (requires { wanted.request_id; })
      request_id = wanted.request_id;
    const scoped_request_id named{request_id};
    auto handled = admit(wanted);
    if (handled)
      handled = handle(wanted);
    if (!handled && handled.error().code != errc::protocol)
      self.out_.answer(call, std::exchange(handled, {}).error());
    self.settle(now);
    return handled;
  }

  template <class Request>
  status admit(const Request& wanted) {
    // Notices and commits only end what was admitted before.
    if (is_notice(Request::verb) || Request::verb == wire_verb::commit)
      return {};
    if (self.leases_.contains(call) || self.stores_.contains(call) || self.loads_.contains(call))
      return fail(errc::protocol, "the client used the id of a lease twice");
    if (self.stopping_ || (self.draining_ && Request::verb != wire_verb::flush))
      return node_is_stopping();
    if constexpr (requires { wanted.keys; }) {
      if (!wanted.keys.empty())
        log(log_level::debug, "{} of {} blocks over {}", to_string(Request::verb),
            wanted.keys.size(), self.config_.paths[path_and_channel_of(call.client).first]);
      self.purges_.check(wanted.keys);
      self.expiry_.check(wanted.keys);
      // A miss is explained by what has been announced.
      self.announce_changes(now);
    }
    return {};
  }

  /// Early enough for the answer to be of use before the client's own deadline.
  time_point answer_by(std::uint32_t timeout_ms, duration max_margin = 250ms) const {
    const duration timeout = std::chrono::milliseconds{timeout_ms};
    return now + timeout - std::min(timeout / 4, max_margin);
  }

  status answer(reply content) {
    self.out_.answer(call, std::move(content));
    return {};
  }

  status handle(const lookup_request& wanted) {
    if (wanted.keys.empty())
      return answer(lookup_reply{});
    const auto begun = self.figures_.begin_lookup(wanted.space, wanted.keys, wanted.request_id);
    auto content = self.loads_.lookup(wanted);
    self.figures_.end(begun, wanted.space, wanted.keys, content.blocks, now);
    return answer(std::move(content));
  }

  status handle(const places_request& wanted) {
    places_reply content;
    for (const auto& key : wanted.keys)
      content.states.push_back(self.tiers_.fastest_place(key));
    return answer(std::move(content));
  }

  status handle(const watch_request& wanted) { return answer(self.feed_.since(wanted.cursor)); }

  status handle(const probe_request& wanted) {
    probe_reply content;
    for (const auto block : self.index().find_all(wanted.keys))
      content.states.push_back(self.tiers_.state_of(wanted.keys[content.states.size()], block));
    return answer(std::move(content));
  }

  status handle(const remove_request& wanted) {
    remove_reply content;
    const auto blocks = self.index().find_all(wanted.keys);
    for (std::size_t at = 0; at < blocks.size(); ++at) {
      const auto& key = wanted.keys[at];
      content.blocks += self.tiers_.state_of(key, blocks[at]) == block_state::absent ? 0 : 1;
      self.tiers_.remove(key, miss_reason::purged);
    }
    self.placement_.on_removed(wanted.keys, now);
    return answer(content);
  }

  status handle(pin_request& wanted) {
    const auto deadline = answer_by(wanted.timeout_ms, duration::max());
    std::size_t promised = 0;
    if (kind_of_use(wanted) == use_kind::load && wanted.purpose != locate_purpose::other &&
        !wanted.keys.empty())
      promised =
          self.figures_.end(self.figures_.begin_load(wanted.space, wanted.keys, now), wanted.space,
                            wanted.keys, self.loads_.count_leading(wanted.keys), now);
    return self.loads_.pin(call, std::move(wanted), static_cast<std::uint32_t>(promised), deadline,
                           now);
  }

  status handle(place_request& wanted) {
    const auto deadline = answer_by(wanted.timeout_ms);
    return self.loads_.place(call, std::move(wanted), deadline, now);
  }

  status handle(allocate_request& wanted) {
    self.accounts_.on_store(call.client, wanted.space);
    return self.stores_.allocate(call, std::move(wanted), self.accounts_.is_patient(call.client),
                                 now);
  }

  /// The reply waits until other nodes would find the blocks.
  status handle(const commit_request& wanted) {
    if (self.stopping_) {
      self.leases_.release(call.client, wanted.lease, now);
      return node_is_stopping();
    }
    TOWPATH_TRY(content, self.leases_.commit(call.client, wanted, now));
    self.announce_changes(now);
    self.directory_.when_announced(
        [out = &self.out_, to = call, done = content] { out->answer(to, done); }, now);
    return {};
  }

  status handle(const flush_request&) {
    if (self.flushes_.size() >= max_waiting_calls)
      return fail(errc::overloaded, "{} flushes are under way already", self.flushes_.size());
    const auto done = [leader = &self, to = call](const status& of_tiers, auto) {
      const auto outcome = leader->accounts_.answer(to.client, of_tiers);
      leader->out_.answer(to, outcome ? result<reply>{flush_reply{}} : outcome.error());
    };
    self.accounts_.on_flush(call.client);
    self.flushes_.begin(std::nullopt, done, call);
    return {};
  }

  status handle(const join_request& wanted) {
    return self.groups_.join(call, wanted, answer_by(wanted.timeout_ms));
  }

  status handle(const acknowledge_request& wanted) {
    return self.groups_.acknowledge(call, wanted, answer_by(wanted.timeout_ms));
  }

  status handle(locate_request& wanted) {
    if (wanted.purpose == locate_purpose::load)
      self.counters_.requested_blocks += wanted.keys.size();
    std::optional<hit_figures::entry> begun;
    if (!wanted.keys.empty() && wanted.purpose == locate_purpose::lookup)
      begun = self.figures_.begin_lookup(wanted.space, wanted.keys, wanted.request_id);
    else if (!wanted.keys.empty() && wanted.purpose == locate_purpose::load)
      begun = self.figures_.begin_load(wanted.space, wanted.keys, now);
    self.observe(wanted.purpose, wanted.keys);
    std::vector<block_state> places;
    if (wanted.purpose == locate_purpose::lookup)
      for (const auto block : self.index().find_all(wanted.keys))
        places.push_back(self.tiers_.place_of(wanted.keys[places.size()], block));
    auto done = [leader = &self, to = call, begun, asked_at = now,
                 places = std::move(places)](const locate_request& asked, locate_reply content,
                                             std::span<const miss_reason> losses) mutable {
      if (begun)
        leader->figures_.end(*begun, asked, content, losses, asked_at);
      if (asked.purpose != locate_purpose::survey)
        leader->placement_.on_holders_found(asked.keys, content, asked_at);
      content.states = std::move(places);
      leader->out_.answer(to, std::move(content));
    };
    self.directory_.locate(std::move(wanted), std::move(done), now);
    return {};
  }

  status handle(const release_notice& wanted) {
    self.cancel({call.client, static_cast<std::uint64_t>(wanted.lease)});
    self.leases_.release(call.client, wanted.lease, now);
    return {};
  }

  status handle(const damage_notice& report) {
    self.leases_.report_damage(call.client, report);
    return {};
  }

  status handle(const shortfall_notice& report) {
    self.figures_.on_shortfall(report, now);
    return {};
  }

  status handle(const stop_notice& report) {
    self.tiers_.note_stop(report.keys, report.reason);
    self.placement_.on_stop(report);
    return {};
  }

  /// Every frame is a sign of life, so this one has nothing more to do.
  static status handle(const heartbeat_notice&) { return {}; }
};

leader_state::leader_state(leader_config config, std::unique_ptr<eviction_policy> policy)
    : config_(std::move(config)), tiers_(config_, std::move(policy), counters_) {
  tiers_.keep_journal(&journal_);
}

void leader_state::add_tier(slow_tier_config config, std::unique_ptr<eviction_policy> policy) {
  tiers_.add(std::move(config), std::move(policy));
  tiers_.keep_journal(&journal_);
  expiry_.sweep_soon();
}

status leader_state::on_frame(channel_id client, const frame& received, time_point now) {
  if (!leases_.is_open(client))
    return {};
  leases_.heard_from(client);
  begin_event(now);
  if (config_.ttl != duration{})
    look_at_clock(now);
  const call_id call{client, received.call};
  auto wanted = decode_request(received.payload);
  if (!wanted && received.kind == frame_kind::request) {
    out_.answer(call, wanted.error());
    return {};
  }
  TOWPATH_CHECK(wanted);
  if (received.kind != (is_notice(verb_of(*wanted)) ? frame_kind::notice : frame_kind::request))
    return fail(errc::protocol, "a KV frame is of the wrong kind for its verb");
  if (const auto room = check_memory_reserve();
      !room && std::holds_alternative<allocate_request>(*wanted)) {
    note_warning("shortage", "memory", "refused a store: " + room.error().message);
    out_.answer(call, room.error());
    return {};
  }
  return std::visit(dispatcher{*this, call, now}, *wanted);
}

void leader_state::begin_event(time_point now) {
  tiers_.idle().set_time(now);
  placement_.spill().set_time(now);
  if (history_.has_step_ended(now))
    history_.close_steps(total_activity(), now);
}

activity leader_state::total_activity() const {
  const auto& lookups = figures_.total();
  const auto [loaded, stored] = leases_.moved_bytes();
  return {lookups.asked, lookups.asked - lookups.found(), counters_.evicted_blocks, loaded, stored};
}

void leader_state::cancel(call_filter calls) {
  stores_.cancel(calls);
  loads_.cancel(calls);
  flushes_.cancel(calls);
}

void leader_state::look_at_clock(time_point now) {
  if (clock_.look(now))
    expiry_.sweep_soon();
}

void leader_state::on_closed(channel_id client, time_point now) {
  if (!leases_.is_open(client))
    return;
  cancel({client});
  groups_.leave(client);
  accounts_.on_closed(client);
  leases_.on_closed(client, now);
  settle(now);
}

void leader_state::on_report(std::size_t tier, std::uint64_t order, storage_report report,
                             time_point now) {
  if (!report.found.blocks.empty())
    expiry_.sweep_soon();
  tiers_.slow().at(tier).on_report(order, std::move(report), now);
  tiers_.signal_room();
  settle(now);
}

void leader_state::purge(const purge_filter& filter, purges::callback done, time_point now) {
  purges_.begin(filter, std::move(done), now);
  stores_.on_purge(filter);
  purges_.sweep();
  settle(now);
}

void leader_state::catch_up(const missed_purges& missed, time_point now) {
  look_at_clock(now);
  purges_.catch_up(missed, now);
  purges_.sweep();
  settle(now);
}

directory::holdings leader_state::own_holdings() {
  const auto scan = [this](std::uint64_t& cursor, std::size_t rows,
                           const std::function<void(const block_key&)>& visit) {
    return tiers_.scan(cursor, rows, [&](std::size_t tier, block_id block) {
      if (tiers_.offers(tier, block))
        visit(tiers_.index_of(tier).key_of(block));
    });
  };
  const auto on_shared = [this](const directory_message& use) {
    purges_.check(use.keys);
    figures_.on_shared(use.keys);
    observe(use.purpose, use.keys);
  };
  const auto can_fetch = [this](const block_key& key) {
    return !tiers_.slow().empty() && tiers_.holds(key);
  };
  return {[this](const block_key& key) { return tiers_.offers(key); }, scan, on_shared, can_fetch};
}

/// A client of some node of the cluster has asked who holds these keys.
void leader_state::observe(locate_purpose purpose, std::span<const block_key> keys) {
  const auto is_held = [this](const block_key& key) { return tiers_.holds(key); };
  if (purpose == locate_purpose::lookup && !tiers_.slow().empty())
    loads_.prefetch({std::ranges::find_if(keys, is_held), keys.end()}, false);
  else if (purpose == locate_purpose::load)
    tiers_.note_cluster_load(keys);
  if (purpose == locate_purpose::load)
    placement_.on_activity();
}

void leader_state::set_members(const std::vector<member>& others, time_point now) {
  begin_event(now);
  placement_.set_members(others, now);
  directory_.set_members(others, now);
  settle(now);
}

void leader_state::on_peer_message(leader_topic topic, const peer_message& received,
                                   time_point now) {
  begin_event(now);
  if (topic == leader_topic::directory) {
    directory_.on_message(received, now);
  } else {
    look_at_clock(now);
    placement_.on_message(received, now);
  }
  settle(now);
}

void leader_state::on_located(std::uint64_t number, location_list locations, time_point now) {
  placement_.on_located(number, std::move(locations), now);
}

void leader_state::on_read(std::uint64_t number, const result<std::size_t>& current,
                           time_point now) {
  placement_.on_read(number, current, now);
  settle(now);
}

void leader_state::hand_over(time_point deadline, std::function<void()> done, time_point now) {
  placement_.begin_evacuation(deadline, std::move(done), now);
  settle(now);
}

void leader_state::begin_drain() {
  draining_ = true;
  placement_.refuse_blocks();
}

void leader_state::announce_changes(time_point now) {
  if (journal_.empty())
    return;
  const auto changes = std::exchange(journal_, {});
  directory_.announce(changes, now);
  figures_.on_changes(changes);
  feed_.add(changes);
  placement_.on_activity();
}

void leader_state::begin_stop(time_point now) {
  if (std::exchange(stopping_, true))
    return;
  placement_.refuse_blocks();
  while (purges_.is_sweeping())
    purges_.sweep();
  stores_.refuse_all(node_is_stopping());
  loads_.stop_waiting(now);
  for (auto& tier : tiers_.slow()) {
    tier.give_up_purges(node_is_stopping());
    tier.admit_everything();
    if (const auto unwritten = tier.stats().unwritten_blocks; unwritten != 0)
      log(log_level::info, "writing {} blocks to the {} tier", unwritten, tier.name());
  }
  flushes_.begin(std::nullopt, [](const status& outcome, auto) {
    if (!outcome)
      log(log_level::warning, "not all blocks were saved: {}", outcome.error().message);
  });
  settle(now);
}

void leader_state::advance(time_point now) {
  stores_.apply_deadlines(now);
  leases_.advance(now);
  groups_.advance(now);
  tiers_.signal_room();
  settle(now);
}

void leader_state::do_slices(const std::function<time_point()>& clock) {
  const auto now = clock();
  if (now < next_slice())
    return;
  begin_event(now);
  look_at_clock(now);
  purges_.sweep();
  expiry_.sweep(now);
  for (auto& tier : tiers_.slow())
    tier.merge_slice(now);
  placement_.do_slice(now);
  directory_.do_slice(now);
  settle(now);
  rest_until_ = clock() + slice_pause;
}

time_point leader_state::next_slice() const {
  const bool is_due =
      purges_.is_sweeping() || std::ranges::any_of(tiers_.slow(), &slow_tier::is_merging);
  return std::max(rest_until_, is_due ? time_point{}
                                      : std::min({expiry_.next_wakeup(), placement_.next_slice(),
                                                  directory_.next_slice()}));
}

void leader_state::settle(time_point now) {
  begin_event(now);
  look_at_clock(now);
  expiry_.plan(now);
  tiers_.pass_time(now);
  placement_.advance(now);
  loads_.serve(now);
  stores_.serve(now);
  tiers_.send_orders(stores_.waits_for_writes() || loads_.waits_for_writes(), out_, now);
  flushes_.settle();
  announce_changes(now);
  placement_.send_answers(now);
  directory_.advance(now);
}

time_point leader_state::next_wakeup() const {
  return std::min({tiers_.next_wakeup(), leases_.next_wakeup(), stores_.next_wakeup(),
                   loads_.next_wakeup(), groups_.next_wakeup(), directory_.next_wakeup(),
                   next_slice(), placement_.next_wakeup()});
}

cache_stats leader_state::stats(time_point now) const {
  cache_stats totals{.groups = groups_.stats(),
                     .counters = counters_,
                     .directory_entries = directory_.entries(),
                     .members = directory_.members(),
                     .placement = placement_.counters(),
                     .history = history_.steps(total_activity(), now)};
  figures_.add_stats(totals);
  tiers_.add_stats(totals);
  leases_.add_stats(totals);
  stores_.add_stats(totals);
  return totals;
}

status leader_state::audit() const {
  std::map<block_id, std::uint32_t> holds;
  TOWPATH_CHECK(leases_.audit(holds));
  TOWPATH_CHECK(stores_.audit());
  TOWPATH_CHECK(loads_.audit(holds));
  placement_.audit(holds);
  for (const auto& tier : tiers_.slow())
    TOWPATH_CHECK(tier.audit(holds));
  return index().audit(holds);
}

} // namespace towpath::kv
