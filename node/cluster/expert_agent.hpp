#pragma once

#include <towpath/experts/placement/placer.hpp>
#include <towpath/experts/protocol.hpp>
#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/members.hpp>
#include <towpath/node/life_cycle.hpp>

#include <set>

namespace towpath {

/// Speaks for a node's expert host in the cluster: it keeps the other hosts' reports, turns the
/// placer's numbers into experts, and says when the host is to be measured or changed.
class expert_agent {
public:
  /// `offered` is zero for a host that was told which experts to have.
  expert_agent(detail::experts::model_identity model, std::size_t expert_bytes, std::string address,
               std::uint64_t offered, std::uint32_t replicas);

  byte_buffer report() const;

  /// Reports of other models, and empty ones, are passed over.
  void on_report(const peer_message& received);
  void set_members(const std::vector<member>& members, time_point now);

  /// Its own address, and then those of the model's other hosts.
  std::vector<std::string> addresses() const;

  struct change {
    bool load = true;
    std::vector<expert_use> experts;
  };

  /// Starts the rounds of measuring and changing.
  void start(time_point now) {
    started_ = true;
    due_ = now;
  }
  void begin_drain(time_point now);

  /// Whether to ask the host for its figures now, for `on_measured`.
  bool should_measure(time_point now);
  time_point next_wakeup() const { return due_; }

  /// Returns what the host is to load or unload now, for `on_changed`.
  std::optional<change> on_measured(const expert_stats& stats, time_point now);
  void on_changed(const result<std::uint64_t>& count, time_point now);

  /// How far its experts let the node get.
  life_cycle::stage stage() const { return stage_; }

private:
  void measure(const expert_stats& stats, time_point now);
  change step(time_point now);
  void report_shortfall();

  detail::experts::model_identity model_;
  std::string address_;
  detail::experts::placer placer_;
  std::map<channel_id, detail::experts::host_report> reports_;
  std::vector<member> members_;
  /// What the log says already: the members whose model has our name and other weights, and what
  /// the cluster has no room for.
  std::set<channel_id> other_weights_;
  detail::experts::placer::shortfall shortfall_;
  life_cycle::stage stage_ = life_cycle::stage::joining;
  bool started_ = false;
  bool measuring_ = false;
  bool changing_ = false;
  time_point due_ = never;
  time_point may_load_at_;
};

} // namespace towpath
