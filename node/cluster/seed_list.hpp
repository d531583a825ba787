#pragma once

#include <towpath/core/time.hpp>
#include <towpath/transports/net/address.hpp>

#include <map>
#include <set>
#include <vector>

namespace towpath {

/// The addresses that a node keeps trying to join: those in `join`, and all that its names stand
/// for at present. It does no I/O: its owner looks the names up.
class seed_list {
public:
  /// After the start one name is looked up at a time, so a long list costs the DNS no more.
  static constexpr duration look_up_interval = std::chrono::seconds{2};

  /// Of a name with both families, only the addresses of the preferred one are seeds, since the
  /// others are the same machines. The name itself stays a seed, and leads to either.
  seed_list(std::set<std::string> listed, bool prefers_ipv6);

  /// The names to look up now. Each is answered with `on_resolved`.
  std::vector<host_port> take_due(time_point now);

  /// Returns the addresses that are seeds no more. After a failure the name keeps those it had.
  std::vector<std::string> on_resolved(const host_port& name,
                                       const result<std::vector<host_port>>& found, time_point now);

  std::set<std::string> addresses() const;
  time_point next_wakeup() const { return due_; }

  /// Whether each name has been looked up once.
  bool has_tried_all() const { return found_.size() == names_.size(); }

private:
  std::set<std::string> listed_;
  bool prefers_ipv6_;
  std::vector<host_port> names_;
  std::map<std::string, std::set<std::string>> found_;
  std::size_t turn_ = 0;
  time_point due_ = never;
};

} // namespace towpath
