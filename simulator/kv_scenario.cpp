#include <towpath/simulator/kv_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/simulator/block_buffer.hpp>
#include <towpath/simulator/node_parts.hpp>
#include <towpath/simulator/rogue_frame.hpp>

#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

namespace towpath::simulator {

/// Something for a scenario's actor to do.
struct errand {
  std::function<void(caf::event_based_actor*)> action;
};

} // namespace towpath::simulator

TOWPATH_LOCAL_MESSAGE(simulator::errand)

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t actions_per_run = 150;
constexpr std::size_t clients_at_once = 5;
constexpr auto longest_timeout = 1500ms;
constexpr auto longest_freeze = 1200ms;
constexpr auto longest_stall = 8s;
constexpr std::size_t ended_buffers_watched = 16;

class errand_runner final : public caf::event_based_actor {
public:
  using event_based_actor::event_based_actor;

  const char* name() const override { return "caller"; }

  caf::behavior make_behavior() override {
    set_error_handler([](const caf::error&) {});
    return {[this](const errand& next) { next.action(this); }};
  }
};

/// Opens a channel with a real ticket, and abuses it.
class rogue final : public transport_events {
public:
  void on_opened(channel_id opened) override { channel = opened; }
  void on_frame(channel_id, frame) override {}
  void on_closed(channel_id, const error&) override { channel.reset(); }

  std::optional<channel_id> channel;
};

class scenario : public std::enable_shared_from_this<scenario> {
public:
  scenario(simulation& run, simulated_node node, bool with_gpus)
      : run_(run), node_(std::move(node)) {
    if (with_gpus)
      gpu_.emplace(run);
  }

  result<kv_scenario_counts> play() {
    const auto self = shared_from_this();
    run_.add_check("every operation ends once, by its deadline",
                   [self] { return self->check_deadlines(); });
    run_.add_check("ended means untouched", [self] { return self->check_untouched(); });
    while (clients_.size() < clients_at_once)
      clients_.push_back(connect());
    start_rogue();
    auto outcome = act_and_settle();
    rogue_path_->stop();
    TOWPATH_CHECK(outcome);
    TOWPATH_CHECK(run_.run_for(run_.faults().longest_delay * 2 + 1ms));
    TOWPATH_CHECK(check_aftermath());
    return counts_;
  }

private:
  struct client {
    simulated_client link;
    caf::actor caller;
    kv_model model;
    kv_rank rank;
    /// Leases from `pin` and `allocate`, with the verb that uses each.
    std::vector<kv_call> leases;
  };

  struct call_in_flight {
    std::shared_ptr<client> owner;
    kv_call call;
    std::uint64_t tag;
    time_point submitted;
    std::shared_ptr<block_buffer> buffer;
  };

  status act_and_settle() {
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      act();
      // Often no time at all, so that actions race.
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(60ms)));
    }
    TOWPATH_CHECK(run_.run_for(longest_freeze + longest_timeout + 1ms));
    // Reads that a lookup began hold memory until their tier answers.
    TOWPATH_CHECK(run_.run_for(has_slow_tiers() ? 2 * longest_stall : 0s));
    for (const auto& each : clients_)
      while (!each->leases.empty())
        release_one(*each);
    return {};
  }

  void act() {
    auto& chosen = clients_[run_.random(clients_.size())];
    const auto roll = run_.random(1000);
    if (roll < 780)
      submit(chosen, new_call(*chosen));
    else if (roll < 840)
      cancel_one();
    else if (roll < 880)
      release_one(*chosen);
    else if (roll < 905)
      freeze_for_a_while(chosen->link.process);
    else if (roll < 925)
      replace(chosen);
    else if (roll < 930)
      freeze_for_a_while(node_.process());
    else if (roll < 935)
      node_.flip_a_bit();
    else if (roll < 937)
      node_.crash_an_actor();
    else if (roll < 943)
      node_.stall_a_tier(run_.random_time(run_.chance(0.5) ? longest_stall : 1s));
    else if (roll < 946)
      purge(*chosen);
    else if (rogue_->channel)
      static_cast<void>(rogue_path_->send(*rogue_->channel, rogue_frame(run_)));
  }

  bool has_slow_tiers() const { return !node_.internals().devices.empty(); }

  void purge(const client& through) {
    caf::anon_send(
        through.caller, errand{[leader = node_.internals().actors->leader,
                                name = through.model.name](caf::event_based_actor* self) {
          self->request(leader, caf::infinite, msg::purge{{name}}).then([](const msg::purged&) {});
        }});
  }

  std::shared_ptr<client> connect() {
    const auto model = run_.chance(0.7)
                           ? kv_model{"small", "1", dtype::u8, 2, {{2, 16, 16}}}
                           : kv_model{"large", "1", dtype::u8, 2, {{2, 33, 7}, {4, 20, 20}}};
    const auto rank =
        run_.chance(0.6) ? kv_rank{} : kv_rank{static_cast<std::uint32_t>(run_.random(2)), 2};
    auto made = std::make_shared<client>(
        client{*node_.connect(model, rank), run_.system().spawn<errand_runner>(), model, rank});
    run_.assign(made->caller, made->link.process);
    return made;
  }

  void replace(std::shared_ptr<client>& victim) {
    run_.kill(victim->link.process);
    victim = connect();
  }

  void freeze_for_a_while(process_id process) {
    run_.freeze(process);
    run_.after(run_.random_time(longest_freeze), [&run = run_, process] { run.thaw(process); });
  }

  void start_rogue() {
    auto& parts = node_.internals();
    rogue_path_ = parts.control->network().make_transport({}, {});
    rogue_path_->start(rogue_);
    caf::anon_send(clients_[0]->caller, errand{[path = rogue_path_, actors = parts.actors](
                                                   caf::event_based_actor* self) {
                     self->request(actors->io, caf::infinite, msg::invite{actors->leader})
                         .then([path](const msg::invited& made) {
                           static_cast<void>(path->dial(*made.ticket));
                         });
                   }});
    static_cast<void>(run_.run_for({}));
  }

  kv_call new_call(client& owner) {
    const auto timeout = run_.random_time(run_.chance(0.3) ? duration{50ms} : longest_timeout);
    if (!owner.leases.empty() && run_.chance(0.4)) {
      auto use = owner.leases.back();
      if (use.verb == kv_verb::store)
        owner.leases.pop_back();
      use.timeout = timeout;
      return use;
    }
    // Prompts from a small tree, so that they share prefixes.
    std::vector<token_id> tokens(owner.model.block_tokens * (1 + run_.random(5)));
    for (std::size_t at = 0; at < tokens.size(); at += owner.model.block_tokens)
      tokens[at] = static_cast<token_id>(run_.random(2));
    const auto verb = run_.chance(0.6) ? (run_.chance(0.5) ? kv_verb::load : kv_verb::store)
                                       : static_cast<kv_verb>(run_.random(10));
    kv_call call{
        .verb = verb, .keys = *kv_keys::from_tokens(owner.model, tokens), .timeout = timeout};
    if (has_slow_tiers() && (verb == kv_verb::place || run_.chance(0.1)))
      call.to_tier = run_.chance(0.7) ? "disk" : "memory";
    if (run_.chance(0.3))
      call.on_layer = [](std::size_t) {};
    return call;
  }

  void submit(const std::shared_ptr<client>& owner, kv_call call) {
    auto buffer = std::make_shared<block_buffer>(owner->model, owner->rank, call.keys);
    if (call.verb == kv_verb::store)
      buffer->fill();
    if (gpu_ && run_.chance(0.75))
      call.gpus = std::make_shared<kv::call_gpus>(kv::call_gpus{buffer->move_to(*gpu_)});
    call.tensors = buffer->tensors();
    const auto tag = ++last_tag_;
    calls_.emplace(tag, call_in_flight{owner, call, tag, run_.now(), buffer});
    caf::anon_send(owner->caller, errand{[scene = weak_from_this(), target = owner->link.actor,
                                          call, tag](caf::event_based_actor* self) {
                     const auto finish = [scene, tag](const result<kv_outcome>& outcome) {
                       if (const auto alive = scene.lock())
                         alive->on_ended(tag, outcome);
                     };
                     self->request(target, caf::infinite, msg::kv_request{call, tag})
                         .then([finish](const msg::kv_reply& reply) { finish(reply.outcome); },
                               [finish](const caf::error&) {
                                 finish(fail(errc::peer_lost, "the client has ended"));
                               });
                   }});
  }

  template <class Message>
  static void tell(const client& owner, Message message) {
    caf::anon_send(owner.caller,
                   errand{[target = owner.link.actor, message](caf::event_based_actor* self) {
                     self->send(target, message);
                   }});
  }

  void cancel_one() {
    if (!calls_.empty())
      tell(*calls_.rbegin()->second.owner, msg::kv_cancel{calls_.rbegin()->first});
  }

  static void release_one(client& owner) {
    if (owner.leases.empty())
      return;
    tell(owner, msg::kv_release{owner.leases.front().lease});
    owner.leases.erase(owner.leases.begin());
  }

  void on_ended(std::uint64_t tag, const result<kv_outcome>& outcome) {
    const auto entry = calls_.extract(tag);
    if (entry.empty())
      return run_.violate(fmt::format("every operation ends once: call {} ended twice", tag));
    auto& ended = entry.mapped();
    run_.note(fmt::format("call {} ends: {}", tag,
                          outcome ? std::to_string(outcome->blocks) : outcome.error().message));
    if (outcome)
      on_success(ended, *outcome);
    else if (outcome.error().code == errc::protocol ||
             outcome.error().code == errc::invalid_argument)
      run_.violate("a sound call failed: " + outcome.error().message);
    else
      ++(outcome.error().code == errc::timeout     ? counts_.timeouts
         : outcome.error().code == errc::cancelled ? counts_.cancellations
                                                   : counts_.other_errors);
    ended.buffer->poison();
    ended_buffers_.push_back(ended.buffer);
  }

  void on_success(const call_in_flight& ended, const kv_outcome& outcome) {
    const auto verb = ended.call.verb;
    if (verb == kv_verb::load && !ended.buffer->has_blocks(outcome.blocks))
      run_.violate(fmt::format("right bytes or none: call {} loaded wrong bytes", ended.tag));
    counts_.verified_blocks += verb == kv_verb::load ? outcome.blocks : 0;
    counts_.flushes += verb == kv_verb::flush ? 1 : 0;
    counts_.stored_blocks += verb == kv_verb::store ? outcome.blocks : 0;
    if (outcome.lease != lease_id{})
      ended.owner->leases.push_back({.verb = verb == kv_verb::pin ? kv_verb::load : kv_verb::store,
                                     .keys = ended.call.keys,
                                     .lease = outcome.lease});
  }

  status check_deadlines() const {
    for (const auto& [tag, each] : calls_) {
      const auto process = each.owner->link.process;
      // A frozen client may not have seen the call before it thawed.
      if (run_.state_of(process) == process_state::running &&
          run_.now() > std::max(each.submitted, run_.state_since(process)) + each.call.timeout)
        return fail(errc::internal, "call {} is past its deadline", tag);
    }
    return {};
  }

  status check_untouched(std::size_t newest = ended_buffers_watched) const {
    for (const auto& buffer :
         std::span{ended_buffers_}.last(std::min(newest, ended_buffers_.size())))
      if (!buffer->is_poisoned())
        return fail(errc::internal, "a buffer was written after its call had ended");
    return {};
  }

  status check_aftermath() {
    if (const auto untouched = check_untouched(ended_buffers_.size()); !untouched)
      return about("ended means untouched", untouched.error());
    const auto state = node_.internals().leader();
    if (!state)
      return {};
    const auto stats = state->stats();
    for (const auto& tier : stats.tiers) {
      counts_.promoted_blocks += tier.counters ? tier.counters->read_blocks : 0;
      counts_.damaged_blocks += tier.counters ? tier.counters->checksum_failures : 0;
    }
    if (stats.leases + stats.waiting_stores + state->index().held_bytes() != 0)
      return fail(errc::internal, "nothing leaks: {} leases and {} waiting stores are left",
                  stats.leases, stats.waiting_stores);
    return {};
  }

  simulation& run_;
  simulated_node node_;
  std::optional<scenario_gpu> gpu_;
  std::vector<std::shared_ptr<client>> clients_;
  std::map<std::uint64_t, call_in_flight> calls_;
  std::uint64_t last_tag_ = 0;
  /// Kept to the end, so that a late write is a finding and not a crash.
  std::vector<std::shared_ptr<block_buffer>> ended_buffers_;
  std::shared_ptr<rogue> rogue_ = std::make_shared<rogue>();
  std::shared_ptr<transport> rogue_path_;
  kv_scenario_counts counts_;
};

} // namespace

node_config kv_scenario_config(simulation& run) {
  const auto memory = 1024 + run.random(4096);
  node_config config{.memory = memory,
                     .policy = run.chance(0.5) ? "lru" : "",
                     .lease_timeout = 400ms,
                     .client_write_limit = memory / (1 + run.random(4)),
                     .ttl = run.chance(0.2) ? run.random_time(4s) : 0s};
  if (run.chance(0.3))
    return config;
  config.disk = {{"first"}, (64 + run.random(256)) * kib, run.chance(0.2)};
  if (run.chance(0.3)) {
    config.disk.directories.emplace_back("second");
    config.disk.size += 64 * kib;
  }
  if (run.chance(0.4))
    config.s3 = {"s3://simulated", (32 + run.random(256)) * kib};
  return config;
}

result<kv_scenario_counts> run_kv_scenario(simulation& run, simulated_node& node, bool with_gpus) {
  return std::make_shared<scenario>(run, node, with_gpus)->play();
}

} // namespace towpath::simulator
