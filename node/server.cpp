#include <towpath/node/server.hpp>

#include <towpath/control/control_endpoint.hpp>
#include <towpath/control/control_port.hpp>
#include <towpath/control/control_system.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/node/cluster/advertised_address.hpp>
#include <towpath/node/node_actors.hpp>
#include <towpath/node/status/routes.hpp>
#include <towpath/node/status/tenant_digests.hpp>
#include <towpath/transports/net/spare_descriptor.hpp>

#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <filesystem>

namespace towpath {
namespace {

using namespace std::chrono_literals;
using stage = life_cycle::stage;

// A lease can be held for ever, so calls under way get only this long.
constexpr duration longest_last_call = 2s;
constexpr duration drain_poll_interval = 10ms;

class running_server final : public server {
public:
  explicit running_server(caf::actor_system* system)
      : shared_(system == nullptr ? control_system::shared() : nullptr),
        system_(system == nullptr ? shared_->get() : *system) {}

  ~running_server() override {
    http_ = nullptr;
    ports_.clear();
    const auto supervisor = node_ ? node_->supervisor : nullptr;
    node_ = nullptr;
    if (!shared_ || !supervisor)
      return;
    const leaves_no_hold scope;
    caf::scoped_actor {
      system_
      } -> wait_for(supervisor);
  }

  status open_ports(const node_config& config) {
    TOWPATH_TRY(listen, parse_address(config.listen));
    TOWPATH_TRY(files, credentials::locate(config.credentials));
    TOWPATH_CHECK(files.create_if_missing());
    TOWPATH_TRY(context, tls_context::load(files));
    TOWPATH_TRY(port, control_port::open(listen, context));
    const auto bound = ports_.emplace_back(std::move(port))->address();
    address_ = bound.to_string();
    TOWPATH_TRY(advertised, advertised_address(config.cluster, bound));
    world_.network = {bound.host, advertised.to_string(), context,
                      make_control_client({files.folder, context})};
    if (!config.socket.empty()) {
      std::error_code ignored;
      TOWPATH_TRY(local,
                  control_port::open(std::filesystem::absolute(config.socket, ignored).string() +
                                         std::string{control_socket_suffix},
                                     config.socket_mode, context));
      ports_.push_back(std::move(local));
    }
    if (config.http.empty())
      return {};
    if (config.http_hide_tenants) {
      TOWPATH_TRY(digest, make_tenant_digest(files));
      world_.network->tenant_digest = std::move(digest);
    }
    const auto ask = [this, digest = world_.network->tenant_digest](
                         control::scope whose) -> result<std::string> {
      if (!has_actors_)
        return fail(errc::unreachable, "the node is starting");
      TOWPATH_TRY(document,
                  own_client_->ask(control_client::local_address, control::get_status{whose}, 5s));
      return digest ? hide_tenants(document, digest) : document;
    };
    TOWPATH_TRY(http, http::server::start(*parse_address(config.http),
                                          http::node_routes(world_.life, ask)));
    http_ = std::move(http);
    world_.network->http_address = http_->address();
    log(log_level::info, "the page, the metrics and the probes are at http://{}/",
        http_->address());
    return {};
  }

  status serve(const node_config& config, std::function<void(const error&)> on_failure) {
    // Whichever comes first of the end of the start and a failure sets it.
    struct start_outcome {
      std::once_flag once;
      status outcome;
    };
    const auto start = std::make_shared<start_outcome>();
    const auto report = [start, life = world_.life,
                         then = std::move(on_failure)](const error& cause) {
      std::call_once(start->once, [&] { start->outcome = cause; });
      life->reach(stage::stopping);
      if (start->outcome && then)
        then(cause);
      else if (start->outcome)
        log(log_level::error, "{}", cause.message);
    };
    TOWPATH_TRY(node,
                spawn_node_actors(system_, config, world_.network ? world_.network->address : "",
                                  world_, report));
    node_ = std::move(node);
    if (http_)
      own_client_ = make_control_client({.local = endpoint()});
    has_actors_ = true;
    for (const auto& port : ports_)
      port->serve([served = endpoint()](secure_connection connection) {
        served->accept(std::move(connection));
      });
    world_.life->wait_for(stage::ready, duration::max());
    std::call_once(start->once, [] {});
    return start->outcome;
  }

  const std::string& address() const override { return address_; }

  void drain(duration timeout) override {
    world_.life->reach(stage::draining);
    if (node_->cluster.actor) {
      const auto deadline = deadline_after(steady_clock::now(), timeout);
      node_->cluster.begin_drain();
      hand_over_blocks(timeout);
      if (!world_.life->wait_for(stage::handed_over, deadline - steady_clock::now()))
        log(log_level::warning, "no other host has taken over some of the experts");
    }
    world_.life->reach(stage::stopping);
    caf::anon_send(node_->leader, msg::drain{});
    const auto deadline = steady_clock::now() + std::min(timeout, longest_last_call);
    while (is_busy() && steady_clock::now() < deadline)
      std::this_thread::sleep_for(drain_poll_interval);
  }

  std::shared_ptr<control_endpoint> endpoint() override {
    std::call_once(has_endpoint_,
                   [this] { endpoint_ = std::make_shared<control_endpoint>(node_->handler()); });
    return endpoint_;
  }

  const node_actors& actors() const override { return *node_; }

private:
  /// The leader keeps the deadline, and a leader that has ended fails the request.
  void hand_over_blocks(duration timeout) {
    const leaves_no_hold scope;
    const caf::scoped_actor self{system_};
    self->request(node_->leader, caf::infinite, msg::hand_over{timeout})
        .receive([](msg::handed_over) {}, [](const caf::error&) {});
  }

  bool is_busy() {
    bool busy = false;
    const leaves_no_hold scope;
    const caf::scoped_actor self{system_};
    const auto ignore = [](const caf::error&) {};
    self->request(node_->leader, longest_last_call, msg::get_cache_stats{})
        .receive([&](const cache_stats& cache) { busy = cache.leases != 0; }, ignore);
    if (node_->experts.host && !busy)
      self->request(node_->experts.host, longest_last_call, msg::get_expert_stats{})
          .receive([&](const expert_stats& experts) { busy = experts.queued_bytes != 0; }, ignore);
    return busy;
  }

  spare_descriptor spare_;
  std::shared_ptr<control_system> shared_;
  caf::actor_system& system_;
  node_environment world_ = node_environment::real();
  std::shared_ptr<node_actors> node_;
  std::atomic<bool> has_actors_{false};
  std::once_flag has_endpoint_;
  std::shared_ptr<control_endpoint> endpoint_;
  std::shared_ptr<control_client> own_client_;
  std::vector<std::unique_ptr<control_port>> ports_;
  std::unique_ptr<http::server> http_;
  std::string address_;
};

} // namespace

result<std::unique_ptr<server>> server::start(const node_config& config, reach who,
                                              std::function<void(const error&)> on_failure,
                                              caf::actor_system* system) {
  return guarded_open([&]() -> result<std::unique_ptr<server>> {
    TOWPATH_CHECK(config.validate());
    const leaves_no_hold scope;
    auto made = std::make_unique<running_server>(system);
    // The ports first, since taking the memory can last a while.
    if (who == reach::control_port)
      TOWPATH_CHECK(made->open_ports(config));
    TOWPATH_CHECK(made->serve(config, std::move(on_failure)));
    return std::unique_ptr<server>{std::move(made)};
  });
}

} // namespace towpath
