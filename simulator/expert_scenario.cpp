#include <towpath/simulator/expert_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/experts/host/host_actor.hpp>
#include <towpath/experts/router/router_actor.hpp>
#include <towpath/simulator/expert_workload.hpp>
#include <towpath/simulator/simulated_control.hpp>

#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t actions_per_run = 120;
constexpr auto ample_timeout = 20s;

// The first two each have half of the experts, and stay up. The last has other weights.
constexpr std::size_t steady_hosts = 2;
constexpr std::size_t all_hosts = 5;

std::string address_of(std::size_t host) {
  return fmt::format("host{}:7411", host);
}

struct host {
  process_id process{};
  transport_actor io;
  detail::experts::host_actor actor;
};

/// The control port of a host that has no node around it. It only hands out tickets.
void give_ticket(caf::event_based_actor* self, const host& target,
                 const control::responder& respond) {
  self->request(target.io, caf::infinite, msg::invite{target.actor})
      .then([respond](const msg::invited& made) { respond(made.ticket); },
            [](const caf::error&) {});
}

class scenario : public std::enable_shared_from_this<scenario> {
public:
  explicit scenario(simulation& run) : run_(run) {}

  result<expert_scenario_counts> play() {
    for (std::size_t at = 0; at < all_hosts; ++at)
      start_host(at);
    TOWPATH_CHECK(start_router());
    TOWPATH_CHECK(act_and_settle());
    TOWPATH_TRY(described, describe());
    counts_.retries = described.counters.retries;
    counts_.hedges = described.counters.hedges;
    caf::anon_send_exit(router_, caf::exit_reason::user_shutdown);
    TOWPATH_CHECK(run_.run_for(1s));
    TOWPATH_CHECK(calls_->check_untouched());
    counts_.verified_calls = calls_->verified_calls();
    return counts_;
  }

private:
  status act_and_settle() {
    // The first calls come before the hosts have answered.
    for (auto early = run_.random(3); early > 0; --early)
      submit();
    TOWPATH_TRY(described, describe());
    TOWPATH_CHECK(described.model);
    for (std::size_t done = 0; done < actions_per_run; ++done) {
      act();
      if (run_.chance(0.6))
        TOWPATH_CHECK(run_.run_for(run_.random_time(100ms)));
    }
    return run_.run_until([this] { return calls_->is_idle(); }, ample_timeout);
  }

  void act() {
    const auto roll = run_.random(100);
    const auto at = steady_hosts + run_.random(all_hosts - steady_hosts);
    const auto& target = hosts_.at(at);
    const auto process = target.process;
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
    } else {
      caf::anon_send(target.actor,
                     msg::change_experts{run_.chance(0.5), "", std::to_string(run_.random(6))});
    }
  }

  void start_host(std::size_t at) {
    auto& made = hosts_.at(at) = {run_.new_process()};
    auto model = open_random_model(at + 1 == all_hosts ? 2 : 1);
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
    run_.assign(made.io, made.process);
    run_.assign(made.actor, made.process);
    ports_->listen(address_of(at), made.process, {[&run = run_, made](const control::call& asked) {
                     run.system().spawn(give_ticket, made, asked.respond);
                   }});
  }

  status start_router() {
    const auto process = run_.new_process();
    std::vector<expert_host> hosts(all_hosts);
    for (std::size_t at = 0; at < all_hosts; ++at)
      hosts[at].address = address_of(at);
    TOWPATH_TRY(made, detail::experts::spawn_router(run_.system(),
                                                    ports_->environment_of(process, {"simulated"}),
                                                    hosts, {.discover = false}));
    router_ = made;
    run_.assign(router_, process);
    calls_ = std::make_shared<expert_workload>(run_, router_, process_id{});
    calls_->start();
    return {};
  }

  result<msg::experts_described> describe() {
    return scripted_actor{run_, {}}.wait_for<msg::experts_described>(run_, router_,
                                                                     msg::describe_experts{});
  }

  void submit() {
    const auto timeout = run_.chance(0.2) ? run_.random_time(200ms) : ample_timeout;
    const bool is_cancelled = run_.chance(0.1);
    const auto tag = calls_->submit(timeout, [=, weak = weak_from_this()](const status& outcome) {
      const auto self = weak.lock();
      if (!self || outcome)
        return;
      if (outcome.error().code == errc::timeout && timeout != ample_timeout)
        ++self->counts_.timeouts;
      else if (outcome.error().code != errc::cancelled || !is_cancelled)
        self->run_.violate("failover is invisible: " + outcome.error().message);
    });
    if (is_cancelled)
      run_.after(run_.random_time(50ms), [calls = calls_, tag] { calls->cancel(tag); });
  }

  simulation& run_;
  std::shared_ptr<simulated_network> network_ = std::make_shared<simulated_network>(run_);
  std::shared_ptr<simulated_control> ports_ = std::make_shared<simulated_control>(run_, network_);
  std::array<host, all_hosts> hosts_;
  expert_router_actor router_;
  std::shared_ptr<expert_workload> calls_;
  expert_scenario_counts counts_;
};

} // namespace

result<expert_scenario_counts> run_expert_scenario(simulation& run) {
  return std::make_shared<scenario>(run)->play();
}

} // namespace towpath::simulator
