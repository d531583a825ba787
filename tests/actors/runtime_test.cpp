#include <support/checks.hpp>

#include <towpath/actors/credit_pool.hpp>
#include <towpath/actors/service_actor.hpp>
#include <towpath/actors/supervisor.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/simulator/seeds.hpp>

#include <caf/event_based_actor.hpp>

namespace towpath::test {
namespace {

using simulator::simulation;

/// Who has been granted what, as the holders themselves believe.
struct beliefs {
  std::map<std::uint64_t, simulator::process_id> holder_of;
  std::size_t grants = 0;
  std::size_t double_releases_caught = 0;
};

/// Takes a credit, works for a while, gives it back twice, and starts again.
class worker final : public caf::event_based_actor {
public:
  worker(caf::actor_config& config, simulation* run, credit_pool_actor pool, beliefs* all,
         simulator::process_id process)
      : event_based_actor(config), run_(*run), pool_(std::move(pool)), all_(*all),
        process_(process) {}

  caf::behavior make_behavior() override {
    acquire();
    return {[this](msg::wakeup) { release(); }};
  }

private:
  void acquire() {
    request(pool_, caf::infinite, msg::acquire_credit{.timeout = 1ms + run_.random_time(1s)})
        .then([this](const msg::acquired& reply) {
          if (!reply.outcome)
            return acquire();
          held_ = *reply.outcome;
          ++all_.grants;
          const auto other = all_.holder_of.find(held_.position);
          if (other != all_.holder_of.end() &&
              run_.state_of(other->second) != simulator::process_state::dead)
            run_.violate("two live actors hold one credit");
          all_.holder_of[held_.position] = process_;
          delayed_send(this, 1ms + run_.random_time(200ms), msg::wakeup{});
        });
    if (run_.chance(0.2))
      send(pool_, msg::cancel_acquire{});
  }

  void release() {
    if (run_.state_of(process_) != simulator::process_state::dead)
      all_.holder_of.erase(held_.position);
    request(pool_, caf::infinite, msg::release_credit{held_.lease})
        .then([this](const msg::released& first) {
          if (!first.outcome && run_.state_of(process_) != simulator::process_state::dead)
            run_.violate(first.outcome.error().message);
        });
    request(pool_, caf::infinite, msg::release_credit{held_.lease})
        .then([this](const msg::released& second) {
          all_.double_releases_caught += second.outcome.error().code == errc::stale_handle ? 1 : 0;
          acquire();
        });
  }

  simulation& run_;
  credit_pool_actor pool_;
  beliefs& all_;
  simulator::process_id process_;
  credit held_;
};

credit_pool_stats stats_of(simulation& run, const credit_pool_actor& pool) {
  std::optional<credit_pool_stats> stats;
  run.system().spawn(
      [&stats](caf::event_based_actor* self, const credit_pool_actor& asked) {
        self->request(asked, caf::infinite, msg::get_credit_stats{})
            .then([&stats](credit_pool_stats found) { stats = found; });
      },
      pool);
  must(run.run_until([&stats] { return stats.has_value(); }, 1s));
  return *stats;
}

using fragile_actor = caf::typed_actor<msg::event<msg::wakeup>>;

class fragile final : public service_actor<fragile_actor> {
public:
  explicit fragile(caf::actor_config& config) : service_actor(config, "fragile") {}

  behavior_type make_behavior() override {
    return {[](msg::wakeup) { throw std::runtime_error{"the table is full"}; }};
  }
};

struct supervised_pair {
  supervised_pair() {
    supervisor = spawn_supervisor(
        run.system(), {{"front", restart(), [this] { return restart(); }}, {"index", index}},
        [this](const error& cause) { failure = cause; });
  }

  caf::actor restart() {
    ++starts;
    return front = caf::actor_cast<caf::actor>(run.system().spawn<fragile>());
  }

  void break_actor(const caf::actor& victim) {
    caf::anon_send(victim, msg::wakeup{});
    must(run.run_for(1s));
  }

  static bool alive(const caf::actor& actor) {
    return !actor->getf(caf::abstract_actor::is_cleaned_up_flag);
  }

  status failure;
  int starts = 0;
  simulation run{1};
  caf::actor front;
  caf::actor index = caf::actor_cast<caf::actor>(run.system().spawn<fragile>());
  caf::actor supervisor;
};

} // namespace

BOOST_AUTO_TEST_SUITE(runtime_test)

BOOST_AUTO_TEST_CASE(credits_are_never_shared_and_return_when_their_holder_is_killed) {
  beliefs all;
  must(simulator::for_each_seed(20, [&all](simulation& run) -> status {
    all.holder_of.clear();
    TOWPATH_TRY(pool, spawn_credit_pool(run.system(), {.capacity = 2, .lease_timeout = 300ms}));
    std::vector<simulator::process_id> processes;
    for (int count = 0; count < 5; ++count) {
      processes.push_back(run.new_process());
      run.assign(run.system().spawn<worker>(&run, pool, &all, processes.back()), processes.back());
    }
    for (const auto process : processes) {
      run.freeze(process);
      TOWPATH_CHECK(run.run_for(run.random_time(1s)));
      if (run.chance(0.5))
        run.thaw(process);
      TOWPATH_CHECK(run.run_for(run.random_time(1s)));
      run.kill(process);
    }
    TOWPATH_CHECK(run.run_for(1ms));
    const auto left = stats_of(run, pool);
    if (left.used + left.leases + left.waiting != 0)
      return fail(errc::internal, "{} credits have leaked", left.used);
    return {};
  }));
  BOOST_CHECK(all.grants > 0 && all.double_releases_caught > 0);
}

BOOST_AUTO_TEST_CASE(credits_return_when_their_reader_hangs) {
  simulation run{1};
  const auto pool = must(spawn_credit_pool(run.system(), {.capacity = 2}));
  const auto holder = run.system().spawn(
      [](caf::event_based_actor* self, const credit_pool_actor& lender) -> caf::behavior {
        self->send(lender, msg::acquire_credit{.if_hung = when_hung::revoke});
        self->send(lender, msg::acquire_credit{.if_hung = when_hung::quarantine});
        return {[](const msg::acquired&) {}};
      },
      pool);
  must(run.run_for(2s));
  BOOST_CHECK_EQUAL(stats_of(run, pool).leases, 2U);
  must(run.run_for(2s));
  BOOST_CHECK(stats_of(run, pool).leases == 1 && stats_of(run, pool).quarantined == 1);
}

BOOST_FIXTURE_TEST_CASE(a_stateless_actor_is_restarted_until_it_fails_too_often, supervised_pair) {
  for (int count = 0; count < 3; ++count)
    break_actor(front);
  BOOST_CHECK(starts == 4 && alive(front) && alive(index) && failure);
  break_actor(front);
  BOOST_CHECK(fails(failure, errc::internal, "its front failed"));
  BOOST_CHECK(!alive(index) && !alive(supervisor));
}

BOOST_FIXTURE_TEST_CASE(any_other_failure_stops_all_with_its_cause, supervised_pair) {
  break_actor(index);
  BOOST_CHECK(fails(failure, errc::internal, "the table is full"));
  BOOST_CHECK(!alive(front) && !alive(supervisor) && starts == 1);
}

BOOST_FIXTURE_TEST_CASE(a_stray_message_is_no_failure_and_neither_is_a_stop, supervised_pair) {
  caf::anon_send(index, 42);
  caf::anon_send(index, caf::make_error(caf::sec::runtime_error));
  must(run.run_for(1s));
  BOOST_CHECK(alive(index));
  caf::anon_send_exit(supervisor, caf::exit_reason::user_shutdown);
  must(run.run_for(1s));
  BOOST_CHECK(!alive(front) && !alive(index) && failure);
}

BOOST_FIXTURE_TEST_CASE(supervision_goes_on_without_a_handle_to_the_supervisor, supervised_pair) {
  supervisor = nullptr;
  must(run.run_for(1s));
  BOOST_CHECK(alive(index));
  break_actor(index);
  BOOST_CHECK(fails(failure, errc::internal, "its index failed"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
