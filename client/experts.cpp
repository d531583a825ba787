#include <towpath/client/experts.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/thread.hpp>
#include <towpath/experts/router/expert_call.hpp>
#include <towpath/node/control_client.hpp>
#include <towpath/node/control_protocol.hpp>
#include <towpath/node/server.hpp>
#include <towpath/transports/net/address.hpp>

#include <condition_variable>

namespace towpath {
namespace {

using namespace std::chrono_literals;

constexpr const char* embedded_address = "embedded";
constexpr unsigned connect_threads = 16;
constexpr duration longest_attach = 3s;
constexpr duration interrupt_interval = 50ms;

/// Counts events, so that none is lost between looking and waiting.
class doorbell {
public:
  void ring() {
    std::unique_lock lock{mutex_};
    ++rings_;
    lock.unlock();
    rung_.notify_all();
  }

  /// Returns once it has rung since `seen`, which it updates, or at `deadline`.
  void wait(std::uint64_t& seen, time_point deadline) {
    std::unique_lock lock{mutex_};
    const auto has_rung = [&] { return rings_ != seen; };
    if (deadline == never)
      rung_.wait(lock, has_rung);
    else
      rung_.wait_until(lock, deadline, has_rung);
    seen = rings_;
  }

private:
  std::mutex mutex_;
  std::condition_variable rung_;
  std::uint64_t rings_ = 0;
};

/// A node that listens on all interfaces cannot know which one we reach it by.
void point_at(const std::string& address, channel_ticket& ticket) {
  const auto node = parse_address(address);
  for (const std::string_view any : {"0.0.0.0:", "[::]:"})
    if (node && ticket.transport != "shm" && ticket.address.starts_with(any))
      ticket.address.replace(0, any.size() - 1, address.substr(0, address.rfind(':')));
}

status check_transport(const std::string& name) {
  return name.empty() ? status{} : backends().validate(name, {"transport", "frames"});
}

} // namespace

struct experts::state {
  experts_options options;
  std::unique_ptr<server> embedded;
  std::shared_ptr<doorbell> bell = std::make_shared<doorbell>();
  std::shared_ptr<executor> connector = make_thread_executor(connect_threads);
  std::shared_ptr<moe::router> routes;
  std::atomic<bool> closing{false};
  std::thread keeper;

  ~state() {
    closing = true;
    bell->ring();
    finish_thread(keeper);
    if (routes)
      routes->close();
    connector = nullptr;
  }

  status start(const std::vector<expert_host>& hosts) {
    TOWPATH_CHECK(check_transport(options.require));
    moe::router_environment world{steady_clock::now,
                                  connector,
                                  [this](const std::string& name) { return make_path(name); },
                                  [this](const std::string& address, const std::string& name) {
                                    return attach(address, name);
                                  },
                                  {},
                                  [signal = bell] { signal->ring(); }};
    if (options.require.empty())
      options.require = backend_choice::current().name_for("transport");
    for (const auto& each : backends().list())
      if (each.kind == "transport" && each.available && !(options.tls && each.name == "rdma"))
        world.transports.push_back(each.name);
    if (world.transports.empty())
      return fail(errc::no_capable_backend, "no transport is available");
    routes = std::make_shared<moe::router>(options.model, std::move(world));
    for (const auto& each : hosts)
      TOWPATH_CHECK(add(each));
    keeper = start_thread("towpath-router", [this] {
      for (std::uint64_t seen = 0; !closing;)
        bell->wait(seen, routes->maintain());
    });
    return settle();
  }

  status add(expert_host host) const {
    if (!embedded || host.address != embedded_address)
      TOWPATH_CHECK(parse_address(host.address));
    host.transport = host.transport.empty() ? options.require : host.transport;
    TOWPATH_CHECK(check_transport(host.transport));
    return routes->add(host);
  }

  void wait_for_first_tries() const {
    const auto deadline = deadline_after(steady_clock::now(), options.connect_timeout);
    for (std::uint64_t seen = 0; !routes->has_tried_all() && steady_clock::now() < deadline;)
      bell->wait(seen, deadline);
  }

  status settle() const {
    wait_for_first_tries();
    routes->settle_weights();
    return routes->table()->links.empty() ? routes->why_unusable() : status{};
  }

  result<std::shared_ptr<transport>> make_path(const std::string& name) const {
    transport_config config{.require_tls = options.tls};
    if (name != "shm") {
      TOWPATH_TRY(files, credentials::locate(options.credentials));
      TOWPATH_TRY(context, tls_context::load(files));
      config.credentials = context;
    }
    return make_transport(name, config);
  }

  result<channel_ticket> attach(const std::string& address, const std::string& name) const {
    const auto deadline = steady_clock::now() + longest_attach;
    const auto wish = control::encode_ticket_wish({{}, name});
    TOWPATH_TRY(body, address == embedded_address
                          ? embedded->call(control::experts_verb, deadline, wish)
                          : call_node(address, {options.credentials}, control::experts_verb,
                                      deadline, wish));
    TOWPATH_TRY(ticket, control::decode_ticket(body));
    point_at(address, ticket);
    return ticket;
  }
};

result<experts> experts::connect(const std::vector<expert_host>& hosts,
                                 const experts_options& options) {
  if (hosts.empty())
    return fail(errc::invalid_argument, "the list of expert hosts is empty");
  auto made = std::make_unique<state>();
  made->options = options;
  TOWPATH_CHECK(made->start(hosts));
  return experts{std::move(made)};
}

result<experts> experts::embed(const node_config& node, const experts_options& options) {
  if (node.experts.checkpoint.empty())
    return fail(errc::invalid_argument, "an embedded host needs a checkpoint");
  auto made = std::make_unique<state>();
  made->options = options;
  TOWPATH_TRY(embedded, server::start(node, server::reach::this_process));
  made->embedded = std::move(embedded);
  TOWPATH_CHECK(made->start({{embedded_address}}));
  return experts{std::move(made)};
}

experts::experts(std::unique_ptr<state> connected) : state_(std::move(connected)) {}
experts::experts(experts&&) noexcept = default;
experts& experts::operator=(experts&&) noexcept = default;
experts::~experts() = default;

status experts::forward(std::uint32_t layer, const tensor_view& x, const tensor_view& expert_ids,
                        const tensor_view& weights, const tensor_view& out,
                        const forward_options& options) {
  const auto replied = std::make_shared<doorbell>();
  moe::expert_call call{state_->routes,
                        {layer, x, expert_ids, weights, out},
                        options.timeout,
                        [replied] { replied->ring(); }};
  auto ask_at = options.interrupted ? steady_clock::now() + interrupt_interval : never;
  for (std::uint64_t seen = 0;; replied->wait(seen, std::min(call.next_wakeup(), ask_at))) {
    if (auto outcome = call.advance())
      return std::move(*outcome);
    if (const auto now = steady_clock::now(); now >= ask_at) {
      if (options.interrupted())
        return fail(errc::cancelled, "the call was interrupted");
      ask_at = now + interrupt_interval;
    }
  }
}

experts_model experts::model() const {
  const auto table = state_->routes->table();
  return {table->model.name, table->model.hidden, table->model.experts_a_layer,
          table->model.layers};
}

std::vector<expert_host_status> experts::hosts() const {
  return state_->routes->hosts();
}

experts_counters experts::counters() const {
  const auto& counted = state_->routes->counted;
  return {counted.calls, counted.retries, counted.hedges, counted.other_numerics_rows};
}

result<std::string> experts::select(std::uint32_t layer, std::uint32_t expert) const {
  const auto table = state_->routes->table();
  const auto* way = table->find({layer, expert});
  if (way == nullptr)
    return fail(errc::invalid_argument, "the model has no expert {} of layer {}", expert, layer);
  const auto* chosen = moe::select_replica(*way, steady_clock::now());
  if (chosen == nullptr)
    return fail(errc::unreachable, "no host can serve expert {} of layer {}", expert, layer);
  return chosen->link->address();
}

status experts::add_host(const expert_host& host) {
  TOWPATH_CHECK(state_->add(host));
  state_->wait_for_first_tries();
  return {};
}

status experts::reconnect(const std::string& address) {
  TOWPATH_CHECK(state_->routes->reconnect(address));
  state_->wait_for_first_tries();
  return {};
}

status experts::deregister(const std::string& address) {
  return state_->routes->remove(address);
}

status experts::reset() {
  state_->routes->reset();
  return state_->settle();
}

} // namespace towpath
