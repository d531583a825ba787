#include <towpath/simulator/simulation.hpp>

#include <towpath/core/fail.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/scheduler/test_coordinator.hpp>
#include <caf/send.hpp>

#include <map>
#include <random>

namespace towpath::simulator {
namespace {

// Actors that keep each other busy would otherwise hang the test, since time never moves.
constexpr std::size_t max_steps_at_one_time = 1'000'000;

struct deterministic_config : caf::actor_system_config {
  deterministic_config() { set("scheduler.policy", caf::atom("testing")); }
};

class simulated_executor final : public executor {
public:
  simulated_executor(simulation& run, process_id owner) : run_(run), owner_(owner) {}

  void post(std::function<void()> job) override {
    run_.after(run_.injected_delay(), std::move(job), owner_);
  }

private:
  simulation& run_;
  process_id owner_;
};

} // namespace

struct simulation::world {
  struct process {
    process_state state = process_state::running;
    time_point since;
  };

  struct event {
    std::function<void()> action;
    process_id owner;
  };

  struct known_actor {
    caf::weak_actor_ptr handle;
    process_id owner{};
  };

  explicit world(std::uint64_t from_seed) : seed(from_seed), random(from_seed) {}

  std::uint64_t seed;
  std::mt19937_64 random;
  fault_rates faults;
  deterministic_config config;
  caf::actor_system system{config};
  caf::scheduler::test_coordinator& scheduler =
      static_cast<caf::scheduler::test_coordinator&>(system.scheduler());
  std::vector<process> processes{1};
  std::map<caf::actor_id, known_actor> actors;
  std::multimap<time_point, event> events;
  std::vector<std::pair<std::string, std::function<status()>>> checks;
  std::vector<std::string> trace;
  std::optional<error> violation;
  std::size_t steps_at_this_time = 0;
  bool ending = false;

  time_point now() const { return scheduler.clock().now(); }
  process& at(process_id id) { return processes.at(static_cast<std::size_t>(id)); }
  bool frozen(process_id id) { return at(id).state == process_state::frozen; }

  void note(std::string_view line) {
    trace.push_back(fmt::format(
        "{:.6f} {}", std::chrono::duration<double>{now().time_since_epoch()}.count(), line));
  }

  known_actor& meet(caf::resumable* job) {
    auto* actor = static_cast<caf::scheduled_actor*>(job);
    return actors.try_emplace(actor->id(), known_actor{actor->ctrl()}).first->second;
  }

  /// Runs one message or event, or moves the clock. False if nothing is left before `limit`.
  bool step(time_point limit) {
    std::vector<std::size_t> jobs;
    for (std::size_t at = 0; at < scheduler.jobs.size(); ++at)
      if (!frozen(meet(scheduler.jobs[at]).owner))
        jobs.push_back(at);
    std::vector<decltype(events)::iterator> due;
    auto next = events.begin();
    for (; next != events.end() && (next->first <= now() || frozen(next->second.owner)); ++next)
      if (!frozen(next->second.owner))
        due.push_back(next);
    if (jobs.empty() && due.empty())
      return advance(std::min(limit, next == events.end() ? never : next->first), limit);

    ++steps_at_this_time;
    const auto pick = random() % (jobs.size() + due.size());
    if (pick < jobs.size()) {
      std::swap(scheduler.jobs.front(), scheduler.jobs[jobs[pick]]);
      const auto* actor = static_cast<caf::scheduled_actor*>(scheduler.jobs.front());
      note(fmt::format("{} #{}", actor->name(), actor->id()));
      scheduler.run_once();
    } else {
      const auto chosen = events.extract(due[pick - jobs.size()]);
      note(fmt::format("event of process {}", static_cast<std::size_t>(chosen.mapped().owner)));
      chosen.mapped().action();
    }
    return true;
  }

  bool advance(time_point target, time_point limit) {
    auto& clock = scheduler.clock();
    if (clock.has_pending_timeout())
      target = std::min(target, clock.schedule().begin()->first);
    const auto before = now();
    const auto fired = clock.advance_time(std::max(target, before) - before);
    if (now() != before)
      steps_at_this_time = 0;
    return fired != 0 || before < limit;
  }

  void violate(std::string_view what) {
    if (violation)
      return;
    note(fmt::format("VIOLATION {}", what));
    violation = fail(errc::internal, "{}", what);
  }

  status run(const std::function<bool()>& done, time_point limit) {
    while (!violation && !done() && step(limit)) {
      for (const auto& [name, check] : checks)
        if (const auto held = check(); !held)
          violate(about(name, held.error()).message);
      if (steps_at_this_time > max_steps_at_one_time)
        violate("the actors keep each other busy, and time never moves");
    }
    return violation ? status{*violation} : status{};
  }
};

simulation::simulation(std::uint64_t seed) : world_(std::make_unique<world>(seed)) {}

simulation::~simulation() {
  auto& all = *world_;
  all.ending = true;
  all.checks.clear();
  all.events.clear();
  // Ending actors can start others, so go on until none is left.
  do {
    for (auto* job : all.scheduler.jobs)
      all.meet(job);
    for (const auto& [id, actor] : std::exchange(all.actors, {}))
      if (const auto alive = actor.handle.lock())
        caf::anon_send_exit(alive, caf::exit_reason::kill);
    for (auto turns = all.scheduler.jobs.size(); turns > 0; --turns)
      all.scheduler.try_run_once();
    all.scheduler.clock().cancel_all();
  } while (all.scheduler.has_job());
  all.system.await_actors_before_shutdown(false);
}

caf::actor_system& simulation::system() {
  return world_->system;
}

std::uint64_t simulation::seed() const {
  return world_->seed;
}

time_point simulation::now() const {
  return world_->now();
}

std::uint64_t simulation::random(std::uint64_t bound) {
  return world_->random() % std::max<std::uint64_t>(bound, 1);
}

bool simulation::chance(double probability) {
  constexpr std::uint64_t scale = 1'000'000'000;
  return static_cast<double>(random(scale)) < probability * scale;
}

duration simulation::random_time(duration longest) {
  return duration{random(longest.count() + 1)};
}

fault_rates& simulation::faults() {
  return world_->faults;
}

void simulation::draw_faults() {
  const auto rate = [this](std::uint64_t max_percent) {
    return chance(0.3) ? 0 : static_cast<double>(1 + random(max_percent)) / 100;
  };
  faults().delay = rate(60);
  faults().longest_delay = random_time(std::chrono::milliseconds{200});
  faults().error = rate(10);
}

duration simulation::injected_delay() {
  return chance(faults().delay) ? random_time(faults().longest_delay) : duration::zero();
}

bool simulation::injected_error() {
  return chance(faults().error);
}

void simulation::after(duration delay, std::function<void()> event, process_id owner) {
  if (!world_->ending && state_of(owner) != process_state::dead)
    world_->events.emplace(deadline_after(now(), delay), world::event{std::move(event), owner});
}

std::shared_ptr<executor> simulation::make_executor(process_id owner) {
  return std::make_shared<simulated_executor>(*this, owner);
}

process_id simulation::new_process() {
  world_->processes.push_back({process_state::running, now()});
  return process_id{world_->processes.size() - 1};
}

void simulation::assign_actor(const caf::strong_actor_ptr& actor, process_id process) {
  world_->actors[actor->id()] = {actor.get(), process};
}

void simulation::freeze(process_id process) {
  if (state_of(process) != process_state::running)
    return;
  note(fmt::format("process {} freezes", static_cast<std::size_t>(process)));
  world_->at(process) = {process_state::frozen, now()};
}

void simulation::thaw(process_id process) {
  if (state_of(process) != process_state::frozen)
    return;
  note(fmt::format("process {} thaws", static_cast<std::size_t>(process)));
  world_->at(process) = {process_state::running, now()};
}

void simulation::kill(process_id process) {
  if (state_of(process) == process_state::dead)
    return;
  note(fmt::format("process {} dies", static_cast<std::size_t>(process)));
  world_->at(process) = {process_state::dead, now()};
  std::erase_if(world_->events,
                [process](const auto& each) { return each.second.owner == process; });
  for (const auto& [id, actor] : world_->actors)
    if (const auto alive = actor.handle.lock(); alive && actor.owner == process)
      caf::anon_send_exit(alive, caf::exit_reason::kill);
}

process_state simulation::state_of(process_id process) const {
  return world_->at(process).state;
}

time_point simulation::state_since(process_id process) const {
  return world_->at(process).since;
}

void simulation::add_check(std::string name, std::function<status()> check) {
  world_->checks.emplace_back(std::move(name), std::move(check));
}

void simulation::violate(const std::string& what) {
  world_->violate(what);
}

status simulation::run_for(duration time) {
  return world_->run([] { return false; }, deadline_after(now(), time));
}

status simulation::run_until(const std::function<bool()>& done, duration limit) {
  TOWPATH_CHECK(world_->run(done, deadline_after(now(), limit)));
  if (!done())
    return fail(errc::timeout, "what the simulation waited for did not happen in time");
  return {};
}

void simulation::note(const std::string& line) {
  world_->note(line);
}

const std::vector<std::string>& simulation::trace() const {
  return world_->trace;
}

} // namespace towpath::simulator
