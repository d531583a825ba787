#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// Here an expert is a number: its layer's position among those that have experts, times the experts
// of a layer, plus its id.
namespace towpath::detail::experts {

/// What a host tells the other members about itself.
struct host_report {
  std::string model;
  std::uint64_t fingerprint = 0;
  /// Of its address, so that it gets the same experts after a restart.
  std::uint64_t seed = 0;
  /// How many experts it has room for. Zero for a host that was told which to have.
  std::uint32_t slots = 0;
  std::uint32_t replicas = 0;
  std::uint8_t draining = 0;
  /// The `plan_inputs` that it acts on.
  std::uint64_t plan = 0;
  /// In rising order, each with its rows a second.
  std::vector<std::uint32_t> held;
  std::vector<std::uint32_t> load;

  bool holds(std::uint32_t expert) const;
  bool takes_experts() const { return slots != 0 && draining == 0; }
  bool has_room() const { return takes_experts() && held.size() < slots; }

  /// Of two hosts, the one with the higher affinity is the first to get an expert. It wins as
  /// often as its share of the slots.
  double affinity(std::uint32_t expert) const;
};

/// For each expert, the positions of its hosts.
using placement = std::vector<std::vector<std::uint32_t>>;

/// Gives each expert its replicas, each on another host, as far as the slots reach: first one for
/// all, then a second. Every host computes the same from the same reports in the same order.
placement plan_placement(std::uint32_t experts, std::span<const host_report* const> hosts);

/// A digest of all that the plan depends on.
std::uint64_t plan_inputs(std::span<const host_report* const> hosts);

} // namespace towpath::detail::experts
