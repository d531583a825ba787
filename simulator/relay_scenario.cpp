#include <towpath/simulator/relay_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/simulator/scenario_gpu.hpp>
#include <towpath/simulator/simulated_relay.hpp>
#include <towpath/transports/cuda/cuda_transport.hpp>

#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>

#include <algorithm>
#include <cstring>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;
using namespace detail::relay;

constexpr std::size_t actions_per_run = 100;
constexpr std::size_t stages_at_once = 3;
constexpr auto longest_timeout = 1500ms;
constexpr auto longest_freeze = 800ms;
constexpr std::size_t ended_buffers_watched = 4;
constexpr std::uint8_t poison = 0xee;
// Stages have the default rank but for one check, so mostly nobody takes the puts for the other.
constexpr std::uint32_t own_rank = 0;
constexpr std::uint32_t other_rank = 1;
constexpr double usual_staged_share = 0.25;

struct stage {
  process_id process{};
  relay_actor relay;
};

/// One put or get, which an actor of its own asks for.
struct watched {
  stage owner;
  std::uint64_t number = 0;
  std::string request_id;
  duration timeout{};
  time_point submitted;
  std::vector<std::uint8_t> bytes;
  /// For a get, what every byte should be.
  std::optional<std::uint8_t> expected;
  /// Set if the bytes are on the GPU.
  std::shared_ptr<scenario_gpu::late_write> written;
  /// Null once it has been killed.
  caf::actor requester;
  /// The relay has let go of the tensors.
  bool ended = false;
  /// Whether it had the expected bytes then.
  bool right = false;
  bool answered = false;
  status outcome;

  bool is_all(std::uint8_t value) const {
    return bytes.empty() ||
           (bytes[0] == value && std::memcmp(bytes.data(), &bytes[1], bytes.size() - 1) == 0);
  }
};

/// Tells of the operation's end in the very step in which it happens, which its reply does not.
std::shared_ptr<void> keep_alive_of(const std::shared_ptr<watched>& work) {
  return {nullptr, [work](void*) { work->ended = true; }};
}

class scenario : public std::enable_shared_from_this<scenario> {
public:
  scenario(simulation& run, bool with_gpus)
      : run_(run), network_(std::make_shared<simulated_network>(run)) {
    if (with_gpus)
      gpu_.emplace(run);
    // An actor awaits each put here, so each such get sends a notice. Only those name no get.
    network_->on_frame = [count = slot_gets_](const frame& sent) {
      if (const auto notice = decode_request(sent.payload);
          notice && sent.kind == frame_kind::notice)
        *count += notice->wanted == verb::received && notice->get == 0 ? 1 : 0;
    };
  }

  result<relay_scenario_counts> play() {
    run_.add_check("the relay's promises", [self = shared_from_this()] { return self->check(); });
    while (stages_.size() < stages_at_once)
      stages_.push_back(start_stage());
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(60ms)));
      act();
    }
    TOWPATH_CHECK(
        run_.run_for(longest_freeze + longest_timeout + run_.faults().longest_delay + 1ms));
    for (const auto& each : stages_)
      audit(each, true);
    TOWPATH_CHECK(run_.run_for(1ms));
    TOWPATH_CHECK(check_untouched(ended_.size()));
    for (const auto& work : ended_)
      if (!work->answered && work->requester &&
          run_.state_of(work->owner.process) != process_state::dead)
        return fail(errc::internal, "operation {} has ended with no reply", work->number);
    // The GPU fails by itself, which would be taken for the frozen sender's doing.
    if (!gpu_) {
      run_.faults().error = run_.faults().loss = 0;
      TOWPATH_CHECK(check_a_frozen_sender_harms_no_other());
      TOWPATH_CHECK(check_an_absent_rank_harms_no_other());
      TOWPATH_CHECK(check_a_frozen_rank_harms_no_other());
    }
    counts_.slot_gets = *slot_gets_;
    return counts_;
  }

private:
  /// A sender freezes with many gets under way. The receiver's gets from another must go on.
  status check_a_frozen_sender_harms_no_other() {
    constexpr std::size_t stuck_gets = 24;
    const auto frozen = start_stage(2 * stuck_gets);
    const auto healthy = start_stage(2);
    const auto receiver = start_stage();
    for (std::size_t made = 0; made < stuck_gets; ++made)
      TOWPATH_CHECK(offer_from(frozen));
    for (const auto& offer : std::span{offers_}.last(stuck_gets))
      get(receiver, offer, 1min);
    run_some_steps(400);
    run_.freeze(frozen.process);
    TOWPATH_CHECK(offer_from(healthy));
    TOWPATH_CHECK(check_succeeds(get(receiver, offers_.back(), 10s)));
    run_.thaw(frozen.process);
    return shut_down({frozen, healthy, receiver});
  }

  /// Puts for a rank that never comes would fill the pool several times. Another's must go on.
  status check_an_absent_rank_harms_no_other() {
    const auto sender = start_stage(2);
    const auto receiver = start_stage();
    const auto staged_share = run_.chance(0.5) ? 1.0 : usual_staged_share;
    for (auto left = 1 + run_.random(24); left > 0; --left)
      TOWPATH_CHECK(offer_from(sender, other_rank, staged_share));
    TOWPATH_CHECK(offer_from(sender, own_rank));
    TOWPATH_CHECK(check_succeeds(get(receiver, offers_.back(), 10s)));
    return shut_down({sender, receiver});
  }

  /// A rank freezes while it reads what fills the pool. Another's put must go on, and so must the
  /// frozen gets afterwards.
  status check_a_frozen_rank_harms_no_other() {
    const auto sender = start_stage(2);
    const auto frozen = start_stage(1, other_rank);
    const auto healthy = start_stage();
    std::vector<std::shared_ptr<watched>> stuck(1 + run_.random(12));
    for (std::size_t made = 0; made < stuck.size(); ++made)
      TOWPATH_CHECK(offer_from(sender, other_rank, 0.75));
    std::ranges::transform(std::span{offers_}.last(stuck.size()), stuck.begin(),
                           [&](const auto& offer) { return get(frozen, offer, 1min); });
    run_some_steps(150);
    run_.freeze(frozen.process);
    TOWPATH_CHECK(offer_from(sender, own_rank));
    TOWPATH_CHECK(check_succeeds(get(healthy, offers_.back(), 10s)));
    run_.thaw(frozen.process);
    for (const auto& each : stuck)
      TOWPATH_CHECK(check_succeeds(each));
    return shut_down({sender, frozen, healthy});
  }

  /// The seed picks the step, so that gets are caught in each of their phases.
  void run_some_steps(std::size_t at_most) {
    auto steps = run_.random(at_most);
    static_cast<void>(run_.run_until([&steps] { return steps-- == 0; }, 1s));
  }

  status offer_from(const stage& sender, std::optional<std::uint32_t> rank = {},
                    double staged_share = usual_staged_share) {
    put(sender, 1min, rank, staged_share);
    return await_offer(10s);
  }

  status await_offer(duration limit) {
    return run_.run_until([this, known = offers_.size()] { return offers_.size() > known; }, limit);
  }

  status check_succeeds(const std::shared_ptr<watched>& work) {
    TOWPATH_CHECK(run_.run_until([&work] { return work->answered; }, 11s));
    if (!work->outcome)
      return fail(errc::internal, "harm stays local: a get between healthy stages failed: {}",
                  work->outcome.error().message);
    return {};
  }

  status shut_down(std::initializer_list<stage> stages) {
    for (const auto& each : stages)
      caf::anon_send_exit(each.relay, caf::exit_reason::user_shutdown);
    return run_.run_for(1s);
  }

  stage start_stage(std::uint32_t credits = 1, std::uint32_t rank = own_rank) {
    const auto process = run_.new_process();
    auto world = *relay_environment(run_, *control_, process,
                                    {.credits = credits, .slot_size_mb = 0.125, .rank = rank});
    if (gpu_) {
      world.gpu = gpu_->port();
      world.paths[0].carrier = cuda::over_channels(world.paths[0].carrier, world.gpu);
    }
    return {process, start_relay(run_, *control_, process, std::move(world))};
  }

  void act() {
    auto& chosen = stages_[run_.random(stages_.size())];
    const auto roll = run_.random(100);
    if (roll < 36 || offers_.empty()) {
      put(chosen, random_timeout(),
          roll >= 12 ? std::nullopt : std::optional{roll < 3 ? other_rank : own_rank});
      // Gets go for the newest offers. A frozen sender makes none, and a violation shows later.
      static_cast<void>(await_offer({}));
    } else if (roll < 79) {
      get(chosen,
          offers_[offers_.size() - 1 - run_.random(std::min<std::size_t>(offers_.size(), 2))],
          random_timeout());
    } else if (roll < 82 && !live_.empty() && live_.back()->requester) {
      caf::send_as(live_.back()->requester, caf::actor_cast<caf::actor>(live_.back()->owner.relay),
                   msg::relay_cancel{});
    } else if (roll < 84 && !live_.empty()) {
      caf::anon_send_exit(std::exchange(live_.back()->requester, nullptr), caf::exit_reason::kill);
    } else if (roll < 88) {
      caf::anon_send(chosen.relay, msg::relay_cleanup{std::to_string(run_.random(4))});
    } else if (roll < 91) {
      run_.freeze(chosen.process);
      run_.after(run_.random_time(longest_freeze),
                 [&run = run_, process = chosen.process] { run.thaw(process); });
    } else if (roll < 92) {
      run_.kill(chosen.process);
      chosen = start_stage();
    } else if (roll < 93) {
      caf::anon_send_exit(chosen.relay, caf::exit_reason::user_shutdown);
      chosen = start_stage();
    } else if (roll < 97) {
      network_->break_a_channel(
          fail(run_.chance(0.7) ? errc::io : errc::unreachable, "an injected failure"));
    } else {
      audit(chosen, false);
    }
  }

  duration random_timeout() {
    return run_.random_time(run_.chance(0.2) ? duration{50ms} : longest_timeout);
  }

  std::shared_ptr<watched> watch(const stage& owner, std::size_t size, std::uint8_t fill,
                                 duration timeout) {
    auto made = live_.emplace_back(std::make_shared<watched>(
        watched{owner, ++last_number_, std::to_string(run_.random(4)), timeout, run_.now(),
                std::vector<std::uint8_t>(size, fill)}));
    if (gpu_ && run_.chance(0.75))
      made->written = gpu_->write_late(made->bytes);
    return made;
  }

  /// Two tensors, so that one can end after the other has.
  static std::vector<tensor_view> halves_of(watched& work) {
    const auto half = std::ssize(work.bytes) / 2;
    std::vector halves{tensor_view::contiguous(work.bytes.data(), dtype::u8, {half}),
                       tensor_view::contiguous(work.bytes.data() + half, dtype::u8, {half})};
    for (auto& each : halves) {
      if (!work.written)
        continue;
      each = simulated_gpus::on_gpu(each);
      each.stream = work.written->queue->handle();
    }
    return halves;
  }

  /// Starts an actor in the stage's process, which ends when its requests have been answered.
  template <class Body>
  caf::actor spawn_in(const stage& owner, Body body) {
    // With no argument to pass on, CAF's `spawn` would dereference a null pointer.
    auto actor = run_.system().spawn(
        [](caf::event_based_actor* self, const std::function<void(caf::event_based_actor*)>& act) {
          self->set_default_handler(caf::drop);
          act(self);
        },
        std::function<void(caf::event_based_actor*)>{std::move(body)});
    run_.assign(actor, owner.process);
    return actor;
  }

  /// Asks for what ends `work`.
  template <class Request>
  void ask_end(caf::event_based_actor* self, const std::shared_ptr<watched>& work,
               Request request) {
    self->request(work->owner.relay, caf::infinite, std::move(request))
        .then([that = shared_from_this(),
               work](const msg::relay_done& done) { that->on_reply(*work, done.outcome); },
              [work](const caf::error&) { work->answered = true; });
  }

  void put(const stage& sender, duration timeout, std::optional<std::uint32_t> rank,
           double staged_share = usual_staged_share) {
    const auto size =
        2 * (run_.chance(0.3) ? run_.random(64)
                              : 17 * kib + run_.random(run_.chance(0.9) ? 8 * kib : 60 * kib));
    const auto fill = static_cast<std::uint8_t>(1 + last_number_ % 200);
    const auto work = watch(sender, size, fill, timeout);
    put_options options{
        work->request_id, {}, run_.chance(0.8) ? 1U : 2U, run_.chance(staged_share), work->timeout};
    if (rank) {
      options.dst_ranks = {*rank};
      options.receivers = 1;
    }
    work->requester =
        spawn_in(sender, [that = shared_from_this(), work, options, fill](auto* self) {
          const auto on_published = [that, self, work, fill](const msg::relay_published& made) {
            if (!made.metadata)
              return that->on_reply(*work, made.metadata.error());
            that->offers_.emplace_back(*made.metadata, fill);
            that->ask_end(self, work, msg::relay_wait{made.metadata->put});
          };
          self->request(work->owner.relay, caf::infinite,
                        msg::relay_put{halves_of(*work), options, 0, keep_alive_of(work)})
              .then(on_published, [work](const caf::error&) { work->answered = true; });
        });
  }

  std::shared_ptr<watched> get(const stage& receiver,
                               const std::pair<relay_metadata, std::uint8_t>& offer,
                               duration timeout) {
    auto work = watch(receiver, offer.first.bytes(), 0, timeout);
    work->expected = offer.second;
    work->requester = spawn_in(receiver, [that = shared_from_this(), work, offer](auto* self) {
      that->ask_end(self, work,
                    msg::relay_get{offer.first,
                                   halves_of(*work),
                                   {work->request_id, work->timeout},
                                   0,
                                   keep_alive_of(work)});
    });
    return work;
  }

  void audit(const stage& audited, bool at_rest) {
    const auto on_stats = [&run = run_, at_rest](const msg::relay_stats_reply& reply) {
      if (!reply.stats && reply.stats.error().code != errc::cancelled)
        run.violate("bounded: " + reply.stats.error().message);
      if (reply.stats && at_rest && reply.stats->used_bytes + reply.stats->operations != 0)
        run.violate(fmt::format("nothing leaks: {} bytes and {} operations are left",
                                reply.stats->used_bytes, reply.stats->operations));
    };
    spawn_in(audited, [relay = audited.relay, on_stats](auto* self) {
      self->request(relay, caf::infinite, msg::relay_get_stats{}).then(on_stats);
    });
  }

  status check() {
    for (auto next = live_.begin(); next != live_.end();) {
      auto& work = **next;
      const auto process = work.owner.process;
      if (work.ended) {
        take_back(work);
        ended_.push_back(*next);
        next = live_.erase(next);
      } else if (run_.state_of(process) == process_state::running && work.requester &&
                 run_.now() > std::max(work.submitted, run_.state_since(process)) + work.timeout) {
        return fail(errc::internal, "operation {} is past its deadline", work.number);
      } else {
        ++next;
      }
    }
    return check_untouched(ended_buffers_watched);
  }

  static void take_back(watched& work) {
    if (work.written)
      static_cast<void>(work.written->queue->drain());
    work.right = work.expected && work.is_all(*work.expected);
    std::ranges::fill(work.bytes, poison);
  }

  void on_reply(watched& work, const status& outcome) {
    run_.note(fmt::format("operation {} ends: {}", work.number,
                          outcome ? "ok" : outcome.error().message));
    if (!work.ended || std::exchange(work.answered, true))
      run_.violate(fmt::format("operation {} has a reply too early, or twice", work.number));
    if (outcome && work.expected && !work.right)
      run_.violate(fmt::format("right bytes or none: get {} has wrong bytes", work.number));
    work.outcome = outcome;
    counts_.verified_gets += outcome && work.expected ? 1 : 0;
    counts_.failures += outcome ? 0 : 1;
  }

  status check_untouched(std::size_t newest) const {
    for (const auto& work : std::span{ended_}.last(std::min(newest, ended_.size())))
      if (run_.state_of(work->owner.process) != process_state::dead && !work->is_all(poison))
        return fail(errc::internal, "ended means untouched: operation {} was written to",
                    work->number);
    return {};
  }

  simulation& run_;
  std::shared_ptr<simulated_network> network_;
  std::shared_ptr<simulated_control> control_ = std::make_shared<simulated_control>(run_, network_);
  std::optional<scenario_gpu> gpu_;
  std::vector<stage> stages_;
  std::vector<std::pair<relay_metadata, std::uint8_t>> offers_;
  std::vector<std::shared_ptr<watched>> live_;
  std::vector<std::shared_ptr<watched>> ended_;
  std::uint64_t last_number_ = 0;
  relay_scenario_counts counts_;
  std::shared_ptr<std::size_t> slot_gets_ = std::make_shared<std::size_t>();
};

} // namespace

result<relay_scenario_counts> run_relay_scenario(simulation& run, bool with_gpus) {
  return std::make_shared<scenario>(run, with_gpus)->play();
}

} // namespace towpath::simulator
