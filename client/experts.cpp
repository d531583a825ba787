#include <towpath/client/experts.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>
#include <towpath/core/os/timer_thread.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/checkpoint/digest.hpp>
#include <towpath/experts/router/expert_call.hpp>
#include <towpath/experts/router/gpu_batch.hpp>
#include <towpath/node/server.hpp>

namespace towpath {
namespace {

constexpr duration interrupt_interval = std::chrono::milliseconds{50};

/// Counts events, so that none is lost between looking and waiting.
class event_counter {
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

/// Waits for the batch's stream and copies its inputs down. The time that takes comes off
/// `timeout`.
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

status wait_for(detail::experts::expert_call& call, event_counter& replied,
                const forward_options& options) {
  auto ask_at = options.interrupted ? steady_clock::now() + interrupt_interval : never;
  for (std::uint64_t seen = 0;;) {
    replied.wait(seen, std::min(call.next_wakeup(), ask_at));
    if (auto outcome = call.advance())
      return std::move(*outcome);
    if (const auto now = steady_clock::now(); now >= ask_at) {
      if (options.interrupted())
        return fail(errc::cancelled, "the call was interrupted");
      ask_at = now + interrupt_interval;
    }
  }
}

result<client_environment> environment_for(const experts_options& options,
                                           std::shared_ptr<control_endpoint> local) {
  backends();
  return client_environment::create(options.credentials, options.require, options.tls, options.rdma,
                                    std::move(local));
}

} // namespace

/// A router, and the thread that keeps its time.
struct experts::state {
  std::unique_ptr<server> embedded;
  event_counter advanced;
  timer_thread timer;
  std::shared_ptr<detail::experts::router> routes;

  ~state() {
    timer.stop();
    if (routes)
      routes->stop();
  }

  void wait_until_connected() {
    for (std::uint64_t seen = 0; routes->is_connecting();)
      advanced.wait(seen, never);
  }
};

result<experts> experts::connect_in(client_environment world, const std::vector<expert_host>& hosts,
                                    const experts_options& options) {
  auto made = std::make_unique<state>();
  auto& self = *made;
  TOWPATH_TRY(routes, detail::experts::router::create(std::move(world), hosts, options,
                                                      [&self] { self.timer.wake_by({}); }));
  self.routes = std::move(routes);
  self.timer.start("towpath-router", [&self] {
    self.timer.wake_by(self.routes->advance());
    self.advanced.ring();
  });
  self.wait_until_connected();
  TOWPATH_CHECK(self.routes->check_usable());
  return experts{std::move(made)};
}

result<experts> experts::connect(const std::vector<expert_host>& hosts,
                                 const experts_options& options) {
  return guarded_open([&]() -> result<experts> {
    TOWPATH_TRY(world, environment_for(options, nullptr));
    return connect_in(std::move(world), hosts, options);
  });
}

result<experts> experts::embed(const node_config& node, const experts_options& options) {
  return guarded_open([&]() -> result<experts> {
    if (node.experts.checkpoint.empty())
      return fail(errc::invalid_argument, "an embedded host needs a checkpoint");
    TOWPATH_TRY(embedded, server::start(node, server::reach::this_process));
    TOWPATH_TRY(world, environment_for(options, embedded->endpoint()));
    TOWPATH_TRY(made, connect_in(std::move(world), {{control_client::local_address}}, options));
    made.state_->embedded = std::move(embedded);
    return std::move(made);
  });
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
  const auto replied = std::make_shared<event_counter>();
  detail::experts::expert_call call{state_->routes,
                                    std::move(batch),
                                    {timeout, {options.traceparent, options.tracestate}},
                                    [replied] { replied->ring(); }};
  auto outcome = call.advance();
  const auto finish = [&] {
    if (!outcome)
      outcome = wait_for(call, *replied, options);
  };
  if (options.meanwhile)
    options.meanwhile(finish);
  else
    finish();
  if (!outcome)
    return fail(errc::cancelled, "the caller gave the call up");
  return std::move(*outcome);
}

result<experts_proof> experts::verify(const std::string& checkpoint,
                                      const verify_options& options) {
  return guarded_open([&]() -> result<experts_proof> {
    TOWPATH_TRY(own, detail::experts::digest_checkpoint(
                         checkpoint, options.config_changes, options.max_bytes,
                         state_->routes->table()->samples_of_partial_hosts(), options.interrupted));
    experts_proof proof{own.model.layers.size() * own.model.experts_per_layer, own.experts.size()};
    proof.own = std::make_shared<const detail::experts::catalogue>(std::move(own));
    TOWPATH_CHECK(verify(proof));
    return proof;
  });
}

status experts::verify(const experts_proof& earlier) {
  if (!earlier.own)
    return fail(errc::invalid_argument, "the proof is empty; verify a checkpoint first");
  state_->wait_until_connected();
  return state_->routes->require(*earlier.own);
}

experts_identity experts::identity() const {
  return state_->routes->identity();
}

std::vector<missing_experts> experts::missing() const {
  return state_->routes->missing();
}

experts_model experts::model() const {
  return state_->routes->model();
}

std::vector<expert_host_status> experts::hosts() const {
  return state_->routes->hosts();
}

experts_counters experts::counters() const {
  return state_->routes->counters();
}

result<std::string> experts::select(std::uint32_t layer, std::uint32_t expert) const {
  return detail::experts::select_replica(*state_->routes, {layer, expert});
}

status experts::add_host(const expert_host& host) {
  TOWPATH_CHECK(state_->routes->add(host));
  state_->wait_until_connected();
  return {};
}

status experts::reconnect(const std::string& address) {
  TOWPATH_CHECK(state_->routes->reconnect(address));
  state_->wait_until_connected();
  return {};
}

status experts::deregister(const std::string& address) {
  return state_->routes->remove(address);
}

status experts::reset() {
  state_->routes->reset();
  state_->wait_until_connected();
  return state_->routes->check_usable();
}

} // namespace towpath
