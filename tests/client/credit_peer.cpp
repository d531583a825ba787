// Takes one credit from a node's pool in another process, says so, and holds it until it is killed.

#include <towpath/client/remote_node.hpp>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/scoped_actor.hpp>

#include <iostream>

int main(int, char** arguments) {
  caf::actor_system_config config;
  caf::actor_system system{config};
  std::string address;
  std::getline(std::cin, address);
  const auto pool = *towpath::spawn_remote_credit_pool(system, address, "slots", arguments[2]);
  const caf::scoped_actor self{system};
  self->request(pool, caf::infinite, towpath::msg::acquire_credit{})
      .receive(
          [](const towpath::msg::acquired& got) {
            std::cout << (got.outcome ? "held" : got.outcome.error().message) << std::endl;
          },
          [](const caf::error&) { std::cout << "no answer" << std::endl; });
  std::getline(std::cin, address);
}
