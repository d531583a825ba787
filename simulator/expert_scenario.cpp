#include <towpath/simulator/expert_scenario.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/experts/host/host_actor.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/experts/router/router_actor.hpp>
#include <towpath/node/builtin_backends.hpp>
#include <towpath/simulator/simulated_control.hpp>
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
constexpr std::byte filler{0xee};

// The first two each have half of the experts, and stay up. The last has other weights.
constexpr std::size_t steady_hosts = 2;
constexpr std::size_t all_hosts = 5;

detail::experts::hosted_model open_model(std::uint64_t seed) {
  return *detail::experts::hosted_model::open(
      {.name = "m"}, detail::experts::random_checkpoint({2, 6, 24, 20, seed}));
}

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
    for (const auto& each : ended_)
      if (std::ranges::count(each->batch.out, filler) != std::ssize(each->batch.out))
        return fail(errc::internal, "ended means untouched: a call's output changed afterwards");
    return counts_;
  }

private:
  struct call {
    detail::experts::random_batch batch;
    byte_buffer expected;
    duration timeout;
    time_point deadline;
    bool cancelled = false;
  };

  status act_and_settle() {
    run_.add_check("every call ends by its deadline", [self = shared_from_this()] {
      const auto is_late = [&](const auto& each) {
        return self->run_.now() > each.second->deadline;
      };
      return std::ranges::any_of(self->calls_, is_late) ? fail(errc::internal, "one has not")
                                                        : status{};
    });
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
    return run_.run_until([this] { return calls_.empty(); }, ample_timeout);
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
    run_.assign(made.io, made.process);
    run_.assign(made.actor, made.process);
    ports_->listen(address_of(at), made.process, {[&run = run_, made](const control::call& asked) {
                     run.system().spawn(
                         [made, respond = asked.respond](caf::event_based_actor* self) {
                           give_ticket(self, made, respond);
                         });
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
    return {};
  }

  result<msg::experts_described> describe() {
    const auto answer = std::make_shared<std::optional<msg::experts_described>>();
    run_.system().spawn([answer, router = router_](caf::event_based_actor* self) {
      self->request(router, caf::infinite, msg::describe_experts{})
          .then([answer](const msg::experts_described& described) { *answer = described; });
    });
    TOWPATH_CHECK(run_.run_until([&answer] { return answer->has_value(); }, 1min));
    return **answer;
  }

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
    std::ranges::fill(batch.out, filler);
    const auto made = calls_[number] = std::make_shared<call>(
        call{std::move(batch), expected, timeout, run_.now() + timeout, run_.chance(0.1)});
    run_.system().spawn([made, number, router = router_, weak = weak_from_this(),
                         cancel_after = run_.random_time(50ms)](caf::event_based_actor* self) {
      const auto& [layer, x, ids, weights, out, combine] = made->batch.views;
      self->request(router, caf::infinite,
                    msg::expert_request{layer, x, ids, weights, out, made->timeout, number, made})
          .then([weak, number](const msg::expert_reply& reply) {
            if (const auto alive = weak.lock())
              alive->on_reply(number, reply.outcome);
          });
      if (made->cancelled)
        self->delayed_send(router, cancel_after, msg::expert_cancel{number});
    });
  }

  void on_reply(std::uint64_t number, const status& outcome) {
    auto& each = *ended_.emplace_back(std::move(calls_.extract(number).mapped()));
    run_.note(fmt::format("call {} ends: {}", number, outcome ? "ok" : outcome.error().message));
    if (outcome) {
      ++counts_.verified_calls;
      if (each.batch.out != each.expected)
        run_.violate(fmt::format("failover is invisible: call {} has other bits", number));
    } else if (outcome.error().code == errc::timeout && each.timeout != ample_timeout) {
      ++counts_.timeouts;
    } else if (outcome.error().code != errc::cancelled || !each.cancelled) {
      run_.violate("failover is invisible: " + outcome.error().message);
    }
    std::ranges::fill(each.batch.out, filler);
  }

  simulation& run_;
  std::shared_ptr<simulated_network> network_ = std::make_shared<simulated_network>(run_);
  detail::experts::hosted_model model_ = open_model(1);
  detail::experts::expert_map weights_ = *model_.load(*model_.choose({}));
  detail::experts::engine engine_{model_.source->shape(), model_.kernel, 1};
  std::shared_ptr<simulated_control> ports_ = std::make_shared<simulated_control>(run_, network_);
  std::array<host, all_hosts> hosts_;
  expert_router_actor router_;
  std::map<std::uint64_t, std::shared_ptr<call>> calls_;
  std::vector<std::shared_ptr<call>> ended_;
  std::uint64_t last_call_ = 0;
  expert_scenario_counts counts_;
};

} // namespace

result<expert_scenario_counts> run_expert_scenario(simulation& run) {
  register_builtin_backends();
  return std::make_shared<scenario>(run)->play();
}

} // namespace towpath::simulator
