#include <towpath/client/spawn_relay.hpp>

#include <towpath/client/relay_types.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/relay/front_actor.hpp>

namespace towpath {

result<relay_actor> spawn_relay(caf::actor_system& system, const std::string& type,
                                const relay_options& options) {
  return guarded_open([&]() -> result<relay_actor> {
    TOWPATH_TRY(world, open_relay_environment(type, options));
    return detail::relay::spawn_relay(system, std::move(world)).handle;
  });
}

} // namespace towpath
