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
// Every process may have something to say to every other.
constexpr std::size_t steps_per_pair = 200;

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
  /// An actor that has a message, or else an event.
  struct task {
    caf::resumable* job = nullptr;
    std::function<void()> action;
    process_id owner{};
  };

  struct process {
    process_state state = process_state::running;
    time_point since;
    /// What came due while it was frozen.
    std::vector<task> parked;
  };

  struct known_actor {
    caf::weak_actor_ptr handle;
    process_id owner{};
  };

  using check_list = std::vector<std::pair<std::string, std::function<status()>>>;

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
  std::multimap<time_point, task> events;
  std::vector<task> ready;
  check_list checks;
  std::map<process_id, check_list> checks_by_owner;
  /// Whose step the last one was. Nothing if it moved the clock.
  std::optional<process_id> last_owner;
  std::vector<std::string> trace;
  std::optional<error> violation;
  std::size_t steps_at_this_time = 0;
  bool traces_steps = true;
  bool ending = false;

  time_point now() const { return scheduler.clock().now(); }
  process& at(process_id id) { return processes.at(static_cast<std::size_t>(id)); }

  void note(std::string_view line) {
    trace.push_back(fmt::format(
        "{:.6f} {}", std::chrono::duration<double>{now().time_since_epoch()}.count(), line));
  }

  /// Takes over the actors that have been woken. Those that are new belong to `parent`.
  void collect_jobs(process_id parent) {
    for (auto* job : std::exchange(scheduler.jobs, {})) {
      auto* actor = static_cast<caf::scheduled_actor*>(job);
      const bool is_new =
          actors.try_emplace(actor->id(), known_actor{actor->ctrl(), parent}).second;
      if (is_new && at(parent).state == process_state::dead)
        caf::anon_send_exit(caf::strong_actor_ptr{actor->ctrl()}, caf::exit_reason::kill);
      ready.push_back({job});
    }
  }

  /// Runs one message or event, or moves the clock. False if nothing is left before `limit`.
  bool step(time_point limit) {
    collect_jobs({});
    while (!events.empty() && events.begin()->first <= now())
      ready.push_back(std::move(events.extract(events.begin()).mapped()));
    while (!ready.empty()) {
      std::swap(ready[random() % ready.size()], ready.back());
      auto next = std::move(ready.back());
      ready.pop_back();
      if (try_to_run(next))
        return true;
    }
    last_owner.reset();
    return advance(std::min(limit, events.empty() ? never : events.begin()->first), limit);
  }

  bool try_to_run(task& next) {
    const auto* actor = static_cast<caf::scheduled_actor*>(next.job);
    const auto owner = actor != nullptr ? actors.at(actor->id()).owner : next.owner;
    if (at(owner).state == process_state::frozen) {
      at(owner).parked.push_back(std::move(next));
      return false;
    }
    // A dead process's actors still take the message that kills them.
    if (at(owner).state == process_state::dead && actor == nullptr)
      return false;
    ++steps_at_this_time;
    last_owner = owner;
    if (traces_steps)
      note(actor != nullptr ? fmt::format("{} #{}", actor->name(), actor->id())
                            : fmt::format("event of process {}", static_cast<std::size_t>(owner)));
    if (actor != nullptr) {
      scheduler.jobs.push_front(next.job);
      scheduler.run_once();
    } else {
      next.action();
    }
    collect_jobs(owner);
    return true;
  }

  void set_state(process_id id, process_state state) {
    auto parked = std::exchange(at(id), {state, now()}).parked;
    std::ranges::move(parked, std::back_inserter(ready));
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

  void run_checks(const check_list& list) {
    for (const auto& [name, check] : list)
      if (const auto held = check(); !held)
        violate(about(name, held.error()).message);
  }

  status run(const std::function<bool()>& done, time_point limit) {
    while (!violation && !done() && step(limit)) {
      run_checks(checks);
      if (!last_owner)
        for (const auto& [owner, list] : checks_by_owner)
          run_checks(list);
      else if (const auto own = checks_by_owner.find(*last_owner); own != checks_by_owner.end())
        run_checks(own->second);
      if (steps_at_this_time >
          max_steps_at_one_time + steps_per_pair * processes.size() * processes.size())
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
  all.checks_by_owner.clear();
  all.events.clear();
  for (std::size_t process = 0; process < all.processes.size(); ++process)
    all.set_state(process_id{process}, process_state::running);
  // Ending actors can start others, so go on until none is left.
  do {
    all.collect_jobs({});
    for (const auto& each : std::exchange(all.ready, {}))
      if (each.job != nullptr)
        all.scheduler.jobs.push_back(each.job);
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
    world_->events.emplace(deadline_after(now(), delay),
                           world::task{nullptr, std::move(event), owner});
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

void simulation::spawn_in(process_id process, const std::function<void()>& spawn) {
  world_->collect_jobs({});
  spawn();
  world_->collect_jobs(process);
}

void simulation::freeze(process_id process) {
  if (state_of(process) != process_state::running)
    return;
  note(fmt::format("process {} freezes", static_cast<std::size_t>(process)));
  world_->set_state(process, process_state::frozen);
}

void simulation::thaw(process_id process) {
  if (state_of(process) != process_state::frozen)
    return;
  note(fmt::format("process {} thaws", static_cast<std::size_t>(process)));
  world_->set_state(process, process_state::running);
}

void simulation::kill(process_id process) {
  if (state_of(process) == process_state::dead)
    return;
  note(fmt::format("process {} dies", static_cast<std::size_t>(process)));
  world_->set_state(process, process_state::dead);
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

void simulation::add_check(std::string name, std::function<status()> check, process_id owner) {
  world_->checks_by_owner[owner].emplace_back(std::move(name), std::move(check));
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

void simulation::trace_notes_only() {
  world_->traces_steps = false;
}

const std::vector<std::string>& simulation::trace() const {
  return world_->trace;
}

} // namespace towpath::simulator
