#pragma once

#include <cstdint>
#include <string>

namespace towpath {

/// Experts by their numbers, each like "0-11,20". Empty means all, and "none" none.
struct expert_selection {
  std::string layers;
  std::string ids;
};

/// docs/experts.md describes each setting.
struct expert_settings {
  /// A folder, a GGUF file or a hub name. Empty means that the node hosts no experts.
  std::string checkpoint;
  expert_selection selection;
  /// Empty, "int8" or "int4".
  std::string quantize;
  /// Empty means the best one.
  std::string kernel;
  /// Zero means as many as the CPU quota allows.
  std::uint32_t threads = 0;
  /// What clients may ask for. Empty means the folder's name.
  std::string name;
  /// If not zero, the host offers this much memory, and the cluster decides which experts it has.
  std::uint64_t memory = 0;
  /// How many hosts the cluster then gives each expert to.
  std::uint32_t replicas = 2;
};

} // namespace towpath
