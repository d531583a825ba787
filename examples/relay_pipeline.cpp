// Runs the two actors of pipeline.hpp over relay actors, all in one's own CAF system.

#include "pipeline.hpp"

#include <towpath/client/spawn_relay.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/scoped_actor.hpp>

#include <iostream>

int main() {
  caf::actor_system_config config;
  caf::actor_system system{config};

  // A relay stops when its last handle is gone, so these are declared after the system.
  const auto sending = towpath::spawn_relay(system, "auto", {.credits = 2, .slot_size_mb = 8});
  const auto receiving = towpath::spawn_relay(system, "auto", {.credits = 2, .slot_size_mb = 8});
  if (!sending || !receiving) {
    std::cerr << "error: " << (sending ? receiving : sending).error().message << '\n';
    return 1;
  }

  towpath::status encoded;
  towpath::status decoded;
  const auto decoder =
      system.spawn(pipeline::decoder, *receiving,
                   pipeline::report{[&decoded](const auto& outcome) { decoded = outcome; }});
  const auto encoder =
      system.spawn(pipeline::encoder, *sending, decoder,
                   pipeline::report{[&encoded](const auto& outcome) { encoded = outcome; }});
  const caf::scoped_actor self{system};
  self->wait_for(encoder, decoder);

  if (!encoded || !decoded) {
    std::cerr << "error: " << (encoded ? decoded : encoded).error().message << '\n';
    return 1;
  }
  std::cout << "relayed " << pipeline::batches << " batches\n";
}
