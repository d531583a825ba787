#pragma once

#include <towpath/kv/medium.hpp>
#include <towpath/simulator/memory_file.hpp>
#include <towpath/simulator/simulation.hpp>

#include <map>

namespace towpath::simulator {

/// What a node's slow tiers keep, across its restarts. Both run the disk tier's own code on files
/// in memory, whose writes tear and fail; the one that stands for S3 also has outages.
class simulated_storage {
public:
  explicit simulated_storage(simulation& run) : run_(run) {}

  std::shared_ptr<medium> open(const tier_settings& tier);

  /// Each sector that was written since its file's last flush may be the old one again.
  void lose_power();

  void flip_a_bit();

private:
  simulation& run_;
  std::map<std::string, std::shared_ptr<file_contents>> files_;
};

} // namespace towpath::simulator
