#include <towpath/simulator/node_parts.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/client/client_actor.hpp>
#include <towpath/simulator/scripted_actor.hpp>
#include <towpath/testing/random_checkpoint.hpp>

#include <caf/send.hpp>

#include <algorithm>
#include <array>

namespace towpath::simulator {
namespace {

// Far enough from 1970 for a clock to be set back.
constexpr wall_time first_wall_time{std::chrono::days{20'000}};

template <class Handle>
bool has_ended(const Handle& actor) {
  return !actor || caf::actor_cast<caf::abstract_actor*>(actor)->getf(
                       caf::abstract_actor::is_cleaned_up_flag);
}

} // namespace

detail::experts::file_opener open_random_checkpoint(std::uint64_t seed) {
  return detail::experts::random_checkpoint(
      {checkpoint_layers, checkpoint_experts, checkpoint_hidden, 20, seed});
}

std::shared_ptr<const kv::leader_state> simulated_node::parts::leader() const {
  return has_ended(actors->leader) ? nullptr : actors->leader_state.lock();
}

void simulated_node::parts::jump_clock() const {
  *clock_error = std::chrono::hours{run.chance(0.4) ? 0 : static_cast<int>(run.random(49)) - 24};
  run.note(
      fmt::format("the clock of {} is now off by {} hours", config.listen, clock_error->count()));
}

bool simulated_node::parts::has_crashed_unprovoked() const {
  if (crashed_at || run.state_of(process) == process_state::dead)
    return false;
  // The supervisor replaces the gateway, and reports the end of any other.
  const auto gateway = actors->gateway->receiver();
  return failure_reported || !gateway || gateway->id() != first_gateway;
}

status simulated_node::parts::check_leaks() const {
  const auto state = leader();
  if (!state || run.state_of(process) != process_state::running)
    return {};
  const auto& network = control->network();
  for (const auto client : *clients) {
    const auto standing = run.state_of(client);
    if (standing == process_state::running || network.whole_since() == never)
      continue;
    // News takes at most one delay, and the node can act on it only while it runs.
    const auto known_for =
        run.now() -
        std::max({run.state_since(client), run.state_since(process), network.whole_since()}) -
        run.faults().longest_delay;
    for (const auto channel : network.channels_dialed_by(client)) {
      const auto held = state->held_by(channel);
      if (standing == process_state::dead && known_for > duration::zero() &&
          held.pins + held.allocations != 0)
        return fail(errc::internal, "dead process {} still holds leases",
                    static_cast<std::size_t>(client));
      if (standing == process_state::frozen && known_for > config.lease_timeout * 5 / 4 &&
          held.pins != 0 && run.now() - held.last_granted > config.lease_timeout * 5 / 4)
        return fail(errc::internal, "hung process {} still holds pins",
                    static_cast<std::size_t>(client));
    }
  }
  return {};
}

status simulated_node::parts::check_bounds() const {
  const auto state = leader();
  return state ? state->audit() : status{};
}

status simulated_node::parts::check_supervision() const {
  if (run.state_of(process) != process_state::running ||
      run.now() <= std::max(crashed_at.value_or(time_point{}), run.state_since(process)))
    return {};
  std::vector ended{has_ended(actors->leader), has_ended(actors->tier), has_ended(actors->io),
                    has_ended(actors->gateway->receiver())};
  for (const auto& tier : actors->slow_tiers)
    ended.push_back(has_ended(tier));
  if (std::ranges::count(ended, failure_reported) != std::ssize(ended))
    return fail(errc::internal,
                "some of the node's actors have ended, and others or the report have not");
  return {};
}

result<simulated_node> simulated_node::spawn(simulation& run, const node_config& config) {
  return spawn(std::make_shared<simulated_network>(run), run, config);
}

result<simulated_node> simulated_node::spawn(std::shared_ptr<simulated_network> network,
                                             simulation& run, const node_config& config) {
  return parts{run, config, std::make_shared<simulated_control>(run, std::move(network))}.start();
}

node_environment simulated_node::parts::environment() {
  const auto make_transport = [plane = control, owner = process](const transport_config& wanted) {
    return plane->network().make_transport(owner, wanted);
  };
  node_environment world{
      .make_transport =
          [make_transport](const std::string&, const transport_config& wanted) {
            return make_transport(wanted);
          },
      .transports =
          [](bool) {
            return std::vector<std::string>{"shm", "tcp"};
          },
      .make_member_transport = make_transport,
      .make_executor = [&run = run, owner = process](unsigned) { return run.make_executor(owner); },
      .make_tier_executor =
          [this](unsigned) { return run.make_executor(devices.emplace_back(run.new_process())); },
      .delivery = run.chance(0.5) ? event_delivery::inline_on_poller : event_delivery::scheduled,
      .id = incarnation{1 + run.random(UINT64_MAX)},
      .wall_clock =
          [&run = run, error = clock_error] {
            return first_wall_time + *error +
                   std::chrono::floor<wall_time::duration>(run.now().time_since_epoch());
          },
      .open_medium = std::bind_front(&simulated_storage::open, storage),
      .open_checkpoint =
          [](const std::string& folder) {
            return folder == random_checkpoint ? open_random_checkpoint()
                                               : detail::experts::files_in(folder);
          },
      .purges = {[kept = purges](const std::string&) { return *kept; },
                 [kept = purges](const purge_log& list, const std::string&) {
                   *kept = list;
                   return status{};
                 }}};
  world.slice = run.chance(0.5) ? 1 + run.random(16) : world.slice;
  if (is_member)
    world.network = {.address = config.listen, .control = control->make_client(process)};
  return world;
}

result<simulated_node> simulated_node::parts::start() const {
  const auto self = std::make_shared<parts>(parts{
      run, config, control, is_member, storage ? storage : std::make_shared<simulated_storage>(run),
      purges ? purges : std::make_shared<purge_log>(), run.new_process()});
  self->clients = clients ? clients : std::make_shared<std::vector<process_id>>();
  self->clock_error = clock_error;
  self->config.experts.threads = 1;
  const auto world = self->environment();
  self->life = world.life;
  const auto on_failure = [watcher = std::weak_ptr{self}](const error&) {
    if (const auto node = watcher.lock())
      node->failure_reported = true;
  };
  result<std::shared_ptr<node_actors>> started;
  run.spawn_in(self->process, [&] {
    started = spawn_node_actors(run.system(), self->config, config.listen, world, on_failure);
  });
  TOWPATH_CHECK(started);
  self->actors = *started;
  self->first_gateway = self->actors->gateway->receiver()->id();
  control->listen(config.listen, self->process, self->actors->handler());
  // A node changes only in its own steps, and with time.
  run.add_check(
      "nothing leaks", [self] { return self->check_leaks(); }, self->process);
  run.add_check(
      "bounded", [self] { return self->check_bounds(); }, self->process);
  run.add_check(
      "never half alive", [self] { return self->check_supervision(); }, self->process);
  simulated_node node;
  node.parts_ = self;
  return node;
}

result<simulated_client> simulated_node::connect(kv_model model, kv_rank rank) {
  TOWPATH_TRY(geometry, kv::block_geometry::create(std::move(model), rank));
  auto& run = parts_->run;
  const auto process = parts_->clients->emplace_back(run.new_process());
  const auto client =
      kv::spawn_client(run.system(), {std::move(geometry),
                                      {parts_->config.listen},
                                      parts_->control->environment_of(process, {"shm"})});
  run.assign(client, process);
  return simulated_client{client, process};
}

void simulated_node::share_credit_pool(std::string name, credit_pool_actor pool) const {
  parts_->actors->credits->post(msg::share_credit_pool{std::move(name), std::move(pool)});
}

process_id simulated_node::process() const {
  return parts_->process;
}

bool simulated_node::alive() const {
  return !parts_->failure_reported && parts_->run.state_of(process()) != process_state::dead;
}

std::size_t simulated_node::leases() const {
  const auto state = parts_->leader();
  return state ? state->stats().leases : 0;
}

void simulated_node::crash_an_actor() {
  const auto& actors = *parts_->actors;
  const std::array victims{caf::actor_cast<caf::actor>(actors.gateway->receiver()),
                           caf::actor_cast<caf::actor>(actors.leader),
                           caf::actor_cast<caf::actor>(actors.tier),
                           caf::actor_cast<caf::actor>(actors.io)};
  const auto& victim = victims.at(parts_->run.random(victims.size()));
  if (!victim)
    return;
  parts_->run.note(fmt::format("actor #{} crashes", victim.id()));
  parts_->crashed_at = parts_->run.now();
  caf::anon_send_exit(victim, caf::exit_reason::kill);
}

void simulated_node::stall_a_tier(duration time) {
  if (parts_->devices.empty())
    return;
  auto& run = parts_->run;
  const auto device = parts_->devices[run.random(parts_->devices.size())];
  run.freeze(device);
  run.after(time, [&run, device] { run.thaw(device); });
}

void simulated_node::hand_over(duration timeout, std::function<void()> done) {
  parts_->run.note(fmt::format("{} hands its blocks over", parts_->config.listen));
  scripted_actor{parts_->run, parts_->process}.ask<msg::handed_over>(
      parts_->actors->leader, msg::hand_over{timeout},
      [done = std::move(done)](const result<msg::handed_over>&) { done(); });
}

result<simulated_node> simulated_node::restart(bool power_lost) {
  auto& run = parts_->run;
  run.kill(parts_->process);
  for (const auto device : parts_->devices)
    run.kill(device);
  if (power_lost)
    parts_->storage->lose_power();
  return parts_->start();
}

void simulated_node::flip_a_bit() {
  parts_->storage->flip_a_bit();
  const auto memory = parts_->actors->memory.lock();
  if (!memory)
    return;
  auto& run = parts_->run;
  const auto bit = run.random(memory->bytes().size() * 8);
  memory->bytes().data()[bit / 8] ^= std::byte{1} << bit % 8;
  run.note(fmt::format("bit {} flips", bit));
}

} // namespace towpath::simulator
