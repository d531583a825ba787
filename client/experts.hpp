#pragma once

#include <towpath/core/tensor_view.hpp>
#include <towpath/experts/expert_hosts.hpp>
#include <towpath/experts/experts_options.hpp>
#include <towpath/node/node_config.hpp>

#include <functional>
#include <memory>

namespace towpath {

struct client_environment;

namespace detail::experts {
struct catalogue;
} // namespace detail::experts

struct forward_options {
  duration timeout = default_timeout;
  /// Asked every 50 ms on the calling thread. True ends the call with `cancelled`.
  std::function<bool()> interrupted;
  /// W3C trace context, for gRPC workers. The first is also the id of a request that has none.
  std::string traceparent;
  std::string tracestate;
  /// Internal. It runs on the calling thread once the requests are sent, and must not touch `out`.
  /// It does the caller's own work, and then calls `finish`, or else the call is cancelled.
  std::function<void(const std::function<void()>& finish)> meanwhile;
};

struct verify_options {
  /// How much of the experts' weights to read whole. A few values of every expert are read besides.
  std::uint64_t max_bytes = std::uint64_t{4} << 30U;
  /// Empty, or a JSON object with the values that the engine uses instead of config.json's.
  std::string config_changes;
  /// Asked now and then on the calling thread. True ends the call with `cancelled`.
  std::function<bool()> interrupted;
};

/// What `experts::verify` has read of an engine's checkpoint.
struct experts_proof {
  /// How many experts the model has, and how many of those are compared by all of their values.
  std::uint64_t experts = 0;
  std::uint64_t compared = 0;
  /// Internal.
  std::shared_ptr<const detail::experts::catalogue> own;
};

/// Runs one model's experts on their hosts. Thread-safe.
class experts {
public:
  /// Succeeds if any host can be used. The others are tried again in the background.
  static result<experts> connect(const std::vector<expert_host>& hosts,
                                 const experts_options& options = {});

  /// Starts a node inside this process, which lives as long as the router, as the host "embedded".
  static result<experts> embed(const node_config& node, const experts_options& options = {});

  /// Internal.
  static result<experts> connect_in(client_environment world, const std::vector<expert_host>& hosts,
                                    const experts_options& options);

  experts(experts&&) noexcept;
  experts& operator=(experts&&) noexcept;
  ~experts();

  /// Sets each row of `out` to the weighted sum of its token's experts. `x` and `out` are
  /// [tokens, hidden], and the others [tokens, top k]. A slot with the id -1 is skipped. Only the
  /// calling thread touches the tensors.
  status forward(std::uint32_t layer, const tensor_view& x, const tensor_view& expert_ids,
                 const tensor_view& weights, const tensor_view& out,
                 const forward_options& options = {});

  /// Proves that the hosts have the experts of `checkpoint`, which is a folder or a name in the
  /// hub's cache. From then until `reset`, a host that has others is refused. It fails with
  /// `invalid_argument` if they differ, and with `not_implemented` if the checkpoint's weights
  /// cannot be read.
  result<experts_proof> verify(const std::string& checkpoint, const verify_options& options = {});

  /// The same after a `reset`, with no reading.
  status verify(const experts_proof& earlier);

  experts_identity identity() const;
  std::vector<missing_experts> missing() const;

  experts_model model() const;
  std::vector<expert_host_status> hosts() const;
  experts_counters counters() const;

  /// The address of the replica that would get this expert's rows now.
  result<std::string> select(std::uint32_t layer, std::uint32_t expert) const;

  /// These two wait for a first try. A host that is down is no error; `hosts` shows it.
  status add_host(const expert_host& host);
  status reconnect(const std::string& address);

  /// Calls in flight go to other replicas.
  status deregister(const std::string& address);

  /// Reconnects to all hosts, and takes the weights that they have now.
  status reset();

private:
  struct state;

  explicit experts(std::unique_ptr<state> connected);

  std::unique_ptr<state> state_;
};

} // namespace towpath
