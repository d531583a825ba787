#pragma once

#include <towpath/core/fail.hpp>
#include <towpath/relay/front_actor.hpp>
#include <towpath/simulator/simulated_control.hpp>

namespace towpath::simulator {

/// All that a relay in `process` needs, with two transports.
inline result<detail::relay::environment> relay_environment(simulation& run,
                                                            simulated_control& control,
                                                            process_id process,
                                                            const relay_options& options) {
  TOWPATH_TRY(size, detail::relay::pool_bytes(options));
  const auto id = 1 + run.random(UINT64_MAX);
  // With few slots, puts often find theirs taken. With none, it is a relay of the first release.
  const auto slot_count = run.chance(0.2) ? 0 : 1 + run.random(8);
  TOWPATH_TRY(memory,
              arena::create(size + slot_count * detail::relay::slot_bytes, 1, incarnation{id}));
  detail::relay::environment world{
      .address = fmt::format("relay-{:x}:7411", id),
      .control = control.make_client(process),
      .memory = memory,
      .slot_count = slot_count,
      // A get on its caller's thread is one step, so no fault can come in the middle of it.
      .max_direct_get_bytes = run.chance(0.3) ? detail::relay::brief_pull_bytes : 0,
      .make_executor = [&run, process](unsigned) { return run.make_executor(process); },
      .new_secret = [&run](std::uint64_t) { return run.random(UINT64_MAX); },
      .delivery = run.chance(0.5) ? event_delivery::scheduled : event_delivery::inline_on_poller,
      .rank = options.rank,
      .world_size = options.world_size};
  for (const auto* name : {"shm", "tcp"})
    world.paths.push_back({name, control.network().make_transport(process, {.exported = memory})});
  return world;
}

inline relay_actor start_relay(simulation& run, simulated_control& control, process_id process,
                               detail::relay::environment world) {
  const auto address = world.address;
  const auto spawned = detail::relay::spawn_relay(run.system(), std::move(world));
  for (const auto& each : spawned.actors)
    run.assign(each, process);
  control.listen(address, process, spawned.handler);
  return spawned.handle;
}

} // namespace towpath::simulator
