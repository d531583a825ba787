#include <towpath/simulator/expert_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/experts/host/host_actor.hpp>
#include <towpath/experts/router/expert_call.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/node/builtin_backends.hpp>
#include <towpath/simulator/simulated_network.hpp>
#include <towpath/testing/random_batch.hpp>
#include <towpath/testing/random_checkpoint.hpp>

#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

#include <algorithm>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t actions_per_run = 120;
constexpr auto ample_timeout = 20s;

// The first two each have half of the experts, and stay up. The last has other weights.
constexpr std::size_t steady_hosts = 2;
constexpr std::size_t all_hosts = 5;

detail::experts::hosted_model open_model(std::uint64_t seed) {
  return *detail::experts::hosted_model::open(
      {.name = "m"}, detail::experts::random_checkpoint({2, 6, 24, 20, seed}));
}

class scenario : public std::enable_shared_from_this<scenario> {
public:
  explicit scenario(simulation& run) : run_(run) {}

  result<expert_scenario_counts> play() {
    for (std::size_t at = 0; at < all_hosts; ++at)
      start_host(at);
    start_router();
    auto outcome = act_and_settle();
    calls_.clear();
    router_->close();
    TOWPATH_CHECK(outcome);
    TOWPATH_CHECK(run_.run_for(1s));
    counts_.retries = router_->counted.retries;
    counts_.hedges = router_->counted.hedges;
    return counts_;
  }

private:
  struct host {
    process_id process{};
    transport_actor io;
    expert_host_actor actor;
    /// Attaching blocks, so its answer is fetched ahead of time.
    std::shared_ptr<std::deque<channel_ticket>> tickets;
  };

  struct call {
    detail::experts::random_batch batch;
    byte_buffer expected;
    duration timeout;
    time_point deadline;
    std::unique_ptr<detail::experts::expert_call> running;
    time_point wakes_at = never;
  };

  status act_and_settle() {
    run_.add_check("every call ends by its deadline", [self = shared_from_this()] {
      const auto is_late = [&](const auto& each) {
        return self->run_.now() > each.second.deadline;
      };
      return std::ranges::any_of(self->calls_, is_late) ? fail(errc::internal, "one has not")
                                                        : status{};
    });
    TOWPATH_CHECK(run_.run_until(
        [this] {
          return router_->table()->links.size() == all_hosts - 1 &&
                 router_->hosts()[0].problem.empty();
        },
        1min));
    router_->settle_weights();
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      act();
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(100ms)));
    }
    return run_.run_until([this] { return calls_.empty(); }, ample_timeout);
  }

  void act() {
    const auto roll = run_.random(100);
    const auto at = steady_hosts + run_.random(all_hosts - steady_hosts);
    const auto process = hosts_[at].process;
    if (roll < 75) {
      submit();
    } else if (roll < 83) {
      run_.freeze(process);
      run_.after(run_.random_time(3s), [&run = run_, process] { run.thaw(process); });
    } else if (roll < 88) {
      run_.kill(process);
    } else if (roll < 93) {
      run_.kill(process);
      start_host(at);
    } else if (roll < 98) {
      caf::anon_send(hosts_[at].actor,
                     msg::change_experts{run_.chance(0.5), "", std::to_string(run_.random(6))});
    } else {
      static_cast<void>(router_->reconnect(std::to_string(at)));
    }
  }

  void start_host(std::size_t at) {
    auto& made = hosts_[at] = {run_.new_process()};
    auto model = at + 1 == all_hosts ? open_model(2) : model_;
    auto experts = *model.load(*model.choose({"", at == 0 ? "0-2" : at == 1 ? "3-5" : ""}));
    made.io = spawn_io_actor(run_.system(), network_->make_transport(made.process, {}),
                             run_.make_executor(made.process), event_delivery::scheduled);
    made.actor = detail::experts::spawn_host(run_.system(), {std::move(model),
                                                             std::move(experts),
                                                             1,
                                                             {made.io},
                                                             run_.make_executor(made.process),
                                                             run_.make_executor(made.process),
                                                             event_delivery::scheduled});
    made.tickets = std::make_shared<std::deque<channel_ticket>>();
    run_.assign(made.io, made.process);
    run_.assign(made.actor, made.process);
    fetch_ticket(made);
  }

  void fetch_ticket(const host& from) {
    run_.system().spawn(
        [](caf::event_based_actor* self, const host& target) {
          self->request(target.io, caf::infinite, msg::invite{target.actor})
              .then([tickets = target.tickets](
                        const msg::invited& made) { tickets->push_back(*made.ticket); },
                    [](const caf::error&) {});
        },
        from);
  }

  result<channel_ticket> attach(const std::string& address) {
    auto& target = hosts_.at(std::stoul(address));
    if (run_.state_of(target.process) != process_state::running || target.tickets->empty())
      return fail(errc::unreachable, "it does not answer");
    const auto ticket = target.tickets->back();
    target.tickets->pop_back();
    fetch_ticket(target);
    return ticket;
  }

  /// Runs `action` after `delay`, if the scenario is still there.
  auto later(std::function<void(scenario&)> action) {
    return [&run = run_, weak = weak_from_this(), action = std::move(action)](duration delay = {}) {
      run.after(delay, [weak, action] {
        if (const auto self = weak.lock())
          action(*self);
      });
    };
  }

  void start_router() {
    router_ = std::make_shared<detail::experts::router>(
        "",
        detail::experts::router_environment{
            [&run = run_] { return run.now(); },
            run_.make_executor(),
            [network = network_](const std::string&) { return network->make_transport({}, {}); },
            [this](const std::string& address, const std::string&) { return attach(address); },
            {"simulated"},
            later(&scenario::maintain)});
    for (std::size_t at = 0; at < all_hosts; ++at)
      static_cast<void>(router_->add({std::to_string(at)}));
  }

  /// One timer stands for the thread that would sleep until `when`.
  void wake_by(time_point when, time_point& armed, std::function<void(scenario&)> action) {
    if (when == never || (armed > run_.now() && armed <= when))
      return;
    armed = when;
    later(std::move(action))(when - run_.now());
  }

  void maintain() { wake_by(router_->maintain(), router_wakes_at_, &scenario::maintain); }

  void submit() {
    const auto timeout = run_.chance(0.2) ? run_.random_time(200ms) : ample_timeout;
    const auto number = ++last_call_;
    detail::experts::random_batch batch{model_.identity, static_cast<std::int64_t>(run_.random(9)),
                                        static_cast<std::int64_t>(1 + run_.random(3)),
                                        run_.chance(0.5) ? dtype::bf16 : dtype::f32,
                                        run_.random(UINT64_MAX)};
    byte_buffer scratch;
    static_cast<void>(forward_locally(engine_, weights_, batch.views, scratch));
    const auto expected = batch.out;
    std::ranges::fill(batch.out, std::byte{0xee});
    auto& made =
        calls_.emplace(number, call{std::move(batch), expected, timeout, run_.now() + timeout})
            .first->second;
    made.running = std::make_unique<detail::experts::expert_call>(
        router_, made.batch.views, timeout,
        later([number](scenario& self) { self.advance(number); }));
    advance(number);
  }

  void advance(std::uint64_t number) {
    const auto found = calls_.find(number);
    if (found == calls_.end())
      return;
    auto& each = found->second;
    const auto outcome = each.running->advance();
    if (!outcome)
      return wake_by(each.running->next_wakeup(), each.wakes_at,
                     [number](scenario& self) { self.advance(number); });
    run_.note(fmt::format("call {} ends: {}", number, *outcome ? "ok" : outcome->error().message));
    if (*outcome && each.batch.out != each.expected)
      run_.violate(fmt::format("failover is invisible: call {} has other bits", number));
    else if (!*outcome && (each.timeout == ample_timeout || outcome->error().code != errc::timeout))
      run_.violate("failover is invisible: " + outcome->error().message);
    ++(*outcome ? counts_.verified_calls : counts_.timeouts);
    calls_.erase(found);
  }

  simulation& run_;
  std::shared_ptr<simulated_network> network_ = std::make_shared<simulated_network>(run_);
  detail::experts::hosted_model model_ = open_model(1);
  detail::experts::expert_map weights_ = *model_.load(*model_.choose({}));
  detail::experts::engine engine_{model_.source->shape(), model_.kernel, 1};
  std::array<host, all_hosts> hosts_;
  std::shared_ptr<detail::experts::router> router_;
  time_point router_wakes_at_ = never;
  std::map<std::uint64_t, call> calls_;
  std::uint64_t last_call_ = 0;
  expert_scenario_counts counts_;
};

} // namespace

result<expert_scenario_counts> run_expert_scenario(simulation& run) {
  register_builtin_backends();
  return std::make_shared<scenario>(run)->play();
}

} // namespace towpath::simulator
