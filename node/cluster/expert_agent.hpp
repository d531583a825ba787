#pragma once

#include <towpath/experts/placement/placer.hpp>
#include <towpath/experts/protocol.hpp>
#include <towpath/messages/expert_stats.hpp>
#include <towpath/messages/members.hpp>

namespace towpath {

/// Speaks for a node's expert host in the cluster: it keeps the other hosts' reports, and turns the
/// placer's numbers into experts.
class expert_agent {
public:
  /// `offered` is zero for a host that was told which experts to have.
  expert_agent(detail::experts::model_identity model, std::size_t expert_bytes, std::string address,
               std::uint64_t offered, std::uint32_t replicas);

  byte_buffer report() const;

  /// Reports of other models, and empty ones, are passed over.
  void on_report(const peer_message& received);
  void set_members(const std::vector<member>& members);

  /// Its own address, and then those of the model's other hosts.
  std::vector<std::string> addresses() const;

  struct change {
    bool load = true;
    std::vector<expert_use> experts;
  };

  void measure(const expert_stats& stats, time_point now);
  change step(time_point now);

  detail::experts::placer& placer() { return placer_; }

private:
  detail::experts::model_identity model_;
  std::string address_;
  detail::experts::placer placer_;
  std::map<channel_id, detail::experts::host_report> reports_;
  std::vector<member> members_;
};

} // namespace towpath
