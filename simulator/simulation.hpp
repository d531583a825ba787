#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <caf/actor_cast.hpp>
#include <caf/actor_control_block.hpp>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace towpath::simulator {

/// Actors and events that freeze and die together. Process zero has all the rest.
enum class process_id : std::size_t {};

enum class process_state { running, frozen, dead };

struct fault_rates {
  /// The chance that a frame or an executor's job is late, and by how much at most.
  double delay = 0;
  duration longest_delay = std::chrono::milliseconds{100};
  /// The chance that a request or a transfer fails.
  double error = 0;
  /// The chance that a frame or a control message is lost, which resets its connection.
  /// `draw_faults` leaves it alone.
  double loss = 0;
};

/// Runs event-based CAF actors on one thread, one message at a time, in an order that a seed picks.
/// Time is simulated, and moves only when nothing can run. One seed always gives one trace.
///
/// Detached and blocking actors have real threads, and do not belong here.
class simulation {
public:
  explicit simulation(std::uint64_t seed);
  simulation(const simulation&) = delete;
  simulation& operator=(const simulation&) = delete;

  /// Kills the actors that are left.
  ~simulation();

  caf::actor_system& system();
  std::uint64_t seed() const;
  time_point now() const;

  /// A number below `bound`.
  std::uint64_t random(std::uint64_t bound);
  bool chance(double probability);
  duration random_time(duration longest);

  /// Starts with no faults.
  fault_rates& faults();

  /// Picks rates from the seed, so that some runs are calm and some are not.
  void draw_faults();

  /// Each draws by `faults()`. For test doubles of one's own.
  duration injected_delay();
  bool injected_error();

  /// Runs `event` after `delay`, and not while `owner` is frozen or once it is dead.
  void after(duration delay, std::function<void()> event, process_id owner = {});

  /// An executor whose jobs are events of `owner`, with injected delays.
  std::shared_ptr<executor> make_executor(process_id owner = {});

  process_id new_process();

  template <class Handle>
  void assign(const Handle& actor, process_id process) {
    assign_actor(caf::actor_cast<caf::strong_actor_ptr>(actor), process);
  }

  /// Assigns the actors that `spawn` starts. Any others belong to the process that started them.
  void spawn_in(process_id process, const std::function<void()>& spawn);

  /// As SIGSTOP, SIGCONT and SIGKILL.
  void freeze(process_id process);
  void thaw(process_id process);
  void kill(process_id process);

  process_state state_of(process_id process) const;

  /// When it came into its present state.
  time_point state_since(process_id process) const;

  /// Runs `check` after every step. Its first failure ends the run.
  void add_check(std::string name, std::function<status()> check);

  /// The same, for what only the steps of `owner` and the passing of time can change.
  void add_check(std::string name, std::function<status()> check, process_id owner);

  /// Fails the run from inside an actor or event.
  void violate(const std::string& what);

  /// Each fails with the first violation, if there has been one.
  status run_for(duration time);

  /// Also fails if `done` is still false after `limit` of simulated time.
  status run_until(const std::function<bool()>& done, duration limit);

  /// Adds a line to the trace.
  void note(const std::string& line);

  /// A line for every step and note so far.
  const std::vector<std::string>& trace() const;
  /// Leaves the steps out of the trace from now on, for a run that has millions.
  void trace_notes_only();

private:
  struct world;

  void assign_actor(const caf::strong_actor_ptr& actor, process_id process);

  std::unique_ptr<world> world_;
};

} // namespace towpath::simulator
