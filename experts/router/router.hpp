#pragma once

#include <towpath/core/executor.hpp>
#include <towpath/experts/expert_hosts.hpp>
#include <towpath/experts/router/foreign_worker.hpp>

#include <list>
#include <set>

namespace towpath::detail::experts {

/// What a node knows of a model's hosts.
struct host_survey {
  /// Whether it is worth asking for experts itself.
  bool is_host = true;
  std::vector<std::string> others;
};

/// What a router takes from the world. The simulator replaces all of it.
struct router_environment {
  std::function<time_point()> clock;
  /// Runs what blocks: the next two, and stopping a transport.
  std::shared_ptr<executor> connector;
  std::function<result<std::shared_ptr<transport>>(const std::string& name)> make_transport;
  std::function<result<channel_ticket>(const std::string& address, const std::string& transport)>
      attach;
  /// The best first.
  std::vector<std::string> transports;
  /// Asks for a call of `maintain` soon. It may run on any thread.
  std::function<void()> wake;
  /// If set, it also uses the hosts that those which were added know of. It blocks.
  std::function<result<host_survey>(const std::string& address)> survey;
  /// For such hosts. Empty means the best.
  std::string found_transport;
};

/// Keeps one connection to each host, and the table of who serves what. Thread-safe. Its lock is
/// for changes alone: calls take `table()`, and then deal with the links.
class router : public std::enable_shared_from_this<router> {
public:
  router(std::string model_name, router_environment world)
      : world_(std::move(world)), ledger_(std::move(model_name)) {}

  /// A `worker` is tried after the hosts, which it is compared with.
  status add(const expert_host& host, std::shared_ptr<foreign_worker> worker = nullptr);

  /// Its calls in flight go to other replicas.
  status remove(const std::string& address);
  status reconnect(const std::string& address);

  /// Reconnects to all, and forgets which weights were in use.
  void reset();

  /// Until this is called, the weights in use are those of the first host that is up, in the order
  /// in which they were added. After it they never change.
  void settle_weights();

  /// Ends all links. The connector then has the last of the work.
  void close();

  /// Connects, and gives up on connections that take too long. Returns when to call it again.
  time_point maintain();

  /// Whether each host has been reached, or has failed, since it was added or reset.
  bool has_tried_all() const;

  /// For when no host is in use.
  error why_unusable() const;

  std::shared_ptr<const route_table> table() const { return table_.load(); }
  std::vector<expert_host_status> hosts() const;
  time_point now() const { return world_.clock(); }

  struct counters {
    std::atomic<std::uint64_t> calls{0};
    std::atomic<std::uint64_t> retries{0};
    std::atomic<std::uint64_t> hedges{0};
    std::atomic<std::uint64_t> other_numerics_rows{0};
  } counted;

private:
  struct host {
    expert_host wanted;
    /// Whether it was found, and not added.
    bool found = false;
    std::shared_ptr<foreign_worker> worker;
    /// Names the present try, so that the result of an abandoned one is dropped.
    std::uint64_t attempt = 0;
    std::size_t transport = 0;
    std::shared_ptr<host_link> link;
    std::shared_ptr<const catalogue> offer;
    /// When to start the next try, or to give this one up.
    time_point due;
    duration backoff{};
    bool tried = false;
    std::optional<error> problem;
    /// It hosts nothing, and is asked for others again only when all are gone.
    bool only_contact = false;
  };

  std::string transport_of(const host& each) const;
  result<std::list<host>::iterator> find(const std::string& address);
  void connect(std::uint64_t attempt, const std::string& address, const std::string& transport,
               bool surveys, foreign_worker* worker);
  void add_found(std::span<const std::string> addresses);
  void follow_catalogues();
  void on_failed(host& each, const error& reason, bool try_next_transport);
  void restart(host& each);
  void on_change();
  void admit(host& each, route_table& table);
  void rebuild();

  router_environment world_;
  std::atomic<std::shared_ptr<const route_table>> table_{std::make_shared<const route_table>()};

  mutable std::mutex mutex_;
  std::list<host> hosts_;
  std::set<std::string> removed_;
  weight_ledger ledger_;
  bool settled_ = false;
  std::uint64_t last_attempt_ = 0;
};

} // namespace towpath::detail::experts
