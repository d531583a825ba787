#include <towpath/node/server.hpp>

#include <towpath/node/control_port.hpp>
#include <towpath/node/control_system.hpp>
#include <towpath/node/node_actors.hpp>

namespace towpath {
namespace {

class running_server final : public server {
public:
  explicit running_server(reach who)
      : system_(who == reach::control_port ? control_system::role::server
                                           : control_system::role::embedded) {}

  status open_port(const node_config& config) {
    TOWPATH_TRY(listen, parse_address(config.listen));
    TOWPATH_TRY(files, credentials::locate(config.credentials));
    TOWPATH_CHECK(files.create_if_missing());
    TOWPATH_TRY(context, tls_context::load(files));
    TOWPATH_TRY(port, control_port::open(listen, std::move(context)));
    port_ = std::move(port);
    address_ = port_->address().to_string();
    return {};
  }

  status serve(const node_config& config, std::function<void(const error&)> on_failure) {
    TOWPATH_TRY(node, spawn_node_actors(system_.get(), config, address_, node_environment::real(),
                                        std::move(on_failure)));
    node_ = std::move(node);
    if (port_)
      port_->serve([this](secure_connection connection) {
        system_.publish(std::move(connection), node_->gateway->get());
      });
    return {};
  }

  const std::string& address() const override { return address_; }

  result<std::string> call(const std::string& verb, time_point deadline,
                           const std::string& request) override {
    return system_.call(node_->gateway->get(), verb, deadline, request);
  }

private:
  // Destroyed from the bottom up: no new connections, then the actors, then their system.
  control_system system_;
  std::shared_ptr<node_actors> node_;
  std::unique_ptr<control_port> port_;
  std::string address_;
};

} // namespace

result<std::unique_ptr<server>> server::start(const node_config& config, reach who,
                                              std::function<void(const error&)> on_failure) {
  TOWPATH_CHECK(config.validate());
  auto made = std::make_unique<running_server>(who);
  // The port first, since taking the memory can last a while.
  if (who == reach::control_port)
    TOWPATH_CHECK(made->open_port(config));
  TOWPATH_CHECK(made->serve(config, std::move(on_failure)));
  return std::unique_ptr<server>{std::move(made)};
}

} // namespace towpath
