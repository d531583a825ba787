#pragma once

#include <towpath/control/dialer.hpp>
#include <towpath/experts/expert_hosts.hpp>
#include <towpath/experts/experts_options.hpp>
#include <towpath/experts/router/foreign_worker.hpp>

#include <list>
#include <set>

namespace towpath::detail::experts {

/// Keeps one connection to each host, and the table of who serves what. The `experts` client and
/// the router's actor both drive it, and nothing but `stop` blocks.
///
/// It is thread-safe. Its lock is for changes alone: an `expert_call` takes `table()`, and then
/// deals with the links. The lock is taken before the dialer's and a link's.
class router : public std::enable_shared_from_this<router> {
public:
  /// `wake` asks for a call of `advance` soon. It runs on any thread with the router's lock held,
  /// and never after `stop`. Nothing is dialed before the first `advance`.
  static result<std::shared_ptr<router>> create(client_environment world,
                                                const std::vector<expert_host>& hosts,
                                                experts_options options,
                                                std::function<void()> wake);

  /// For `create`.
  router(client_environment world, experts_options options, std::function<void()> wake);

  status add(expert_host wanted);

  /// Its calls in flight go to other replicas.
  status remove(const std::string& address);
  status reconnect(const std::string& address);

  /// Reconnects to all, and forgets which weights were in use.
  void reset();

  /// Fails unless the hosts have the weights of `own`, as `digest_checkpoint` gives it. If they do,
  /// any host with others is refused from now until `reset`.
  status require(const catalogue& own);

  /// Ends all links, and waits for the transports' threads, so it is not for one of those. It must
  /// be called.
  void stop();

  /// Connects, and gives up on connections that take too long. Returns when to call it again.
  time_point advance();

  /// True from `create`, `add`, `reconnect` or `reset` until the `advance` that finds every host
  /// reached or failed, or the connect timeout over. After `create` or `reset`, that also settles
  /// the weights: they are those of the first host that is up, in the order in which they were
  /// added.
  bool is_connecting() const;

  /// Fails unless a host is in use.
  status check_usable() const;
  error why_unusable() const;

  std::shared_ptr<const route_table> table() const;
  experts_model model() const;
  std::vector<expert_host_status> hosts() const;
  experts_counters counters() const;
  experts_identity identity() const;
  std::vector<missing_experts> missing() const;
  time_point now() const { return world_.clock(); }

  struct {
    std::atomic<std::uint64_t> calls{0};
    std::atomic<std::uint64_t> retries{0};
    std::atomic<std::uint64_t> hedges{0};
    std::atomic<std::uint64_t> other_numerics_rows{0};
  } counted;

private:
  class attempt_events;

  /// The attempts to reach a host that is in use over a better transport.
  struct path_search {
    peer_link peer;
    std::shared_ptr<host_link> link;
    dialer::dial_id dial{};
  };

  struct host {
    std::string address;
    peer_link peer;
    /// Whether it was discovered, and not added.
    bool found = false;
    std::shared_ptr<foreign_worker> worker;
    /// It hosts nothing, and is asked for the hosts again only when none is in use.
    bool only_contact = false;

    // Of the attempt that is under way or open. The link tells its events from an earlier one's.
    std::shared_ptr<host_link> link;
    dialer::dial_id dial{};
    std::shared_ptr<transport> worker_path;
    std::shared_ptr<const catalogue> offer;
    /// Why its offer is not used.
    std::optional<error> refusal;
    std::optional<path_search> search;

    /// Whether the log says already that it is down.
    bool reported = false;
    /// The same for its being a last resort.
    bool standby_reported = false;

    bool tried() const { return offer || peer.failure(); }
    std::optional<error> problem() const;
  };

  using host_list = control::list_expert_hosts::reply;

  result<std::list<host>::iterator> find(const std::string& address);
  peer_link link_to(const expert_host& wanted) const;
  void await_first_tries();
  bool advance(host& each, time_point now);
  void start(host& each, const link_attempt& attempt);
  time_point advance(const std::string& address, path_search& search, time_point now);
  void adopt(host& each, path_search found);
  void drop_attempt(host& each, const error& reason);
  void restart(host& each);

  result<bool> take_survey(const host_list& listed);
  void on_survey(host& each, const link_attempt& attempt, const result<host_list>& listed,
                 std::shared_ptr<link_events> events);
  void on_catalogue(host& each, catalogue offer);
  void on_failed(host& each, const error& reason);
  static void report(host& each);

  void add_found(const std::string& address);
  bool follow_catalogues();
  void admit(host& each, route_table& table);
  void publish();

  /// `stop` drops its control client, under the lock. The rest never changes.
  client_environment world_;
  const experts_options options_;

  /// Held only to copy or swap the pointer. `std::atomic<std::shared_ptr>` locks as well, in a way
  /// that TSan reports as a race with GCC 12.
  mutable std::mutex table_mutex_;
  std::shared_ptr<const route_table> table_ = std::make_shared<const route_table>();

  mutable std::mutex mutex_;
  std::function<void()> wake_;
  std::shared_ptr<dialer> dialer_;
  /// Connecting to a `foreign_worker` blocks. Null until there is one.
  std::shared_ptr<executor> worker_connector_;
  std::list<host> hosts_;
  std::set<std::string> removed_;
  /// Links to close once the table that lacks them is out.
  std::vector<std::pair<std::shared_ptr<host_link>, error>> dropped_;
  weight_ledger ledger_;
  time_point connecting_until_ = never;
  bool settled_ = false;
  bool has_had_model_ = false;
};

} // namespace towpath::detail::experts
