#include <towpath/client/experts.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/control/client_environment.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/router/expert_call.hpp>
#include <towpath/experts/router/gpu_batch.hpp>
#include <towpath/experts/trace_context.hpp>
#include <towpath/node/server.hpp>

#include <condition_variable>

namespace towpath {
namespace {

using namespace std::chrono_literals;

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

status check_transport(const std::string& name) {
  return name.empty() ? status{} : backends().validate(name, {"transport", "frames"});
}

/// Takes the time that it needs off `timeout`.
result<std::unique_ptr<detail::experts::gpu_batch>> stage(detail::experts::router& routes,
                                                          const detail::experts::token_batch& batch,
                                                          const forward_options& options,
                                                          duration& timeout) {
  const auto table = routes.table();
  if (table->model.hidden == 0)
    return routes.why_unusable();
  TOWPATH_CHECK(batch.validate_tensors(table->model));
  const auto deadline = deadline_after(steady_clock::now(), timeout);
  auto ask_at = steady_clock::now() + interrupt_interval;
  auto staged = detail::experts::gpu_batch::stage(batch, [&] {
    const auto now = steady_clock::now();
    if (now >= deadline || !options.interrupted || now < ask_at)
      return now >= deadline;
    ask_at = now + interrupt_interval;
    return options.interrupted();
  });
  timeout = deadline - steady_clock::now();
  if (!staged && timeout <= duration{})
    return fail(errc::timeout, "the work on the batch's stream did not end within {}",
                format_duration(options.timeout));
  return staged;
}

} // namespace

struct experts::state {
  experts_options options;
  std::unique_ptr<server> embedded;
  client_environment dialer;
  std::mutex model_mutex;
  /// Once it is known, a second model in the cluster changes nothing.
  std::string model_in_use;
  std::shared_ptr<doorbell> bell = std::make_shared<doorbell>();
  std::shared_ptr<executor> connector = make_thread_executor(connect_threads);
  std::shared_ptr<detail::experts::router> routes;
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
    backends();
    TOWPATH_TRY(made, client_environment::create(options.credentials, options.require, options.tls,
                                                 embedded ? embedded->endpoint() : nullptr));
    dialer = std::move(made);
    detail::experts::router_environment world{
        .clock = steady_clock::now,
        .connector = connector,
        .make_transport = [this](const std::string& name) { return dialer.make_transport(name); },
        .attach =
            [this](const std::string& address, const std::string& name) {
              auto ticket =
                  dialer.control->ask(address,
                                      control::attach{control::service::experts,
                                                      {},
                                                      name,
                                                      dialer.required == "shm" ? "" : machine_id()},
                                      longest_attach);
              if (ticket)
                point_at(address, *ticket);
              return ticket;
            },
        .transports = dialer.transports,
        .wake = [signal = bell] { signal->ring(); },
        .found_transport = dialer.required};
    if (options.discover && !embedded)
      world.survey = [this](const std::string& address) { return survey(address); };
    routes = std::make_shared<detail::experts::router>(options.model, std::move(world));
    for (const auto& each : hosts)
      TOWPATH_CHECK(add(each));
    keeper = start_thread("towpath-router", [this] {
      for (std::uint64_t seen = 0; !closing;)
        bell->wait(seen, routes->maintain());
    });
    return settle();
  }

  status add_worker(const expert_host& host) const {
    if (options.tls || !(host.transport.empty() || host.transport == detail::experts::grpc_name))
      return fail(errc::invalid_argument, "{} is reached over plain gRPC, which rules out {}",
                  quote(host.address), options.tls ? "tls" : quote(host.transport));
    TOWPATH_TRY(channel, detail::experts::grpc_channel());
    TOWPATH_TRY(worker, channel.make_worker(host.address));
    return routes->add({host.address, detail::experts::grpc_name}, std::move(worker));
  }

  status add(expert_host host) const {
    if (host.address.starts_with(detail::experts::grpc_scheme))
      return add_worker(host);
    TOWPATH_CHECK(dialer.check_address(host.address));
    host.transport = host.transport.empty() ? dialer.required : host.transport;
    TOWPATH_CHECK(check_transport(host.transport));
    return routes->add(host);
  }

  void wait_for_first_tries() const {
    const auto deadline = deadline_after(steady_clock::now(), options.connect_timeout);
    for (std::uint64_t seen = 0; !routes->has_tried_all() && steady_clock::now() < deadline;)
      bell->wait(seen, deadline);
  }

  status settle() {
    wait_for_first_tries();
    routes->settle_weights();
    use_model(routes->table()->model.name);
    return routes->table()->links.empty() ? routes->why_unusable() : status{};
  }

  void use_model(std::string name) {
    const std::lock_guard lock{model_mutex};
    model_in_use = std::move(name);
  }

  result<detail::experts::host_survey> survey(const std::string& address) {
    TOWPATH_TRY(listed, dialer.control->ask(address, control::list_expert_hosts{}, longest_attach));
    const std::lock_guard lock{model_mutex};
    const auto& wanted = options.model.empty() ? model_in_use : options.model;
    std::set<std::string> models;
    detail::experts::host_survey found{false};
    for (const auto& [host, model] : listed) {
      if (!wanted.empty() && model != wanted)
        continue;
      models.insert(quote(model));
      if (host.empty())
        found.is_host = true;
      else
        found.others.push_back(host);
    }
    if (models.size() > 1)
      return fail(errc::invalid_argument, "the cluster serves {}; name the model",
                  join(std::vector(models.begin(), models.end()), " and "));
    // With none to be had, its own refusal says why.
    found.is_host = found.is_host || found.others.empty();
    return found;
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
  TOWPATH_CHECK(made->start({{control_client::local_address}}));
  return experts{std::move(made)};
}

experts::experts(std::unique_ptr<state> connected) : state_(std::move(connected)) {}
experts::experts(experts&&) noexcept = default;
experts& experts::operator=(experts&&) noexcept = default;
experts::~experts() = default;

status experts::forward(std::uint32_t layer, const tensor_view& x, const tensor_view& expert_ids,
                        const tensor_view& weights, const tensor_view& out,
                        const forward_options& options) {
  detail::experts::token_batch batch{layer, x, expert_ids, weights, out};
  auto timeout = options.timeout;
  std::unique_ptr<detail::experts::gpu_batch> staged;
  if (detail::experts::is_on_gpu(batch)) {
    TOWPATH_TRY(copied, stage(*state_->routes, batch, options, timeout));
    staged = std::move(copied);
    batch = staged->on_cpu();
  }
  const auto replied = std::make_shared<doorbell>();
  detail::experts::expert_call call{state_->routes, std::move(batch), timeout,
                                    [replied] { replied->ring(); }};
  auto ask_at = options.interrupted ? steady_clock::now() + interrupt_interval : never;
  const detail::experts::trace_context trace{options.traceparent, options.tracestate};
  TOWPATH_CHECK(trace.check());
  const detail::experts::scoped_trace traced{trace};
  std::optional<scoped_request_id> named;
  if (!trace.parent.empty() && scoped_request_id::current().empty())
    named.emplace(trace.parent);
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
  return {table->model.name, table->model.hidden, table->model.experts_per_layer,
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
  const auto* chosen = detail::experts::select_replica(*way, steady_clock::now());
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
  state_->use_model({});
  state_->routes->reset();
  return state_->settle();
}

} // namespace towpath
