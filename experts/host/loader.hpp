#pragma once

#include <towpath/experts/checkpoint/checkpoint.hpp>
#include <towpath/experts/expert_settings.hpp>
#include <towpath/experts/host/host_state.hpp>
#include <towpath/experts/kernels/backends.hpp>

#include <atomic>

namespace towpath::detail::experts {

/// Checks all that needs no I/O.
status check_settings(const expert_settings& settings);

/// What a host has to offer, and the means to load it.
struct hosted_model {
  static result<hosted_model> open(const expert_settings& settings, const file_opener& open_file);

  /// Fails if it names an expert that the model does not have.
  result<std::vector<expert_id>> choose(const expert_selection& selection) const;

  /// Loads all or none, on several threads, and logs its progress.
  result<expert_map> load(std::span<const expert_id> ids,
                          const std::atomic<bool>& stopped = false) const;

  model_identity identity;
  std::string numerics;
  expert_kernel kernel{};
  std::shared_ptr<checkpoint> source;
};

result<std::vector<expert_id>> choose_experts(const model_identity& identity,
                                              const expert_selection& selection);

} // namespace towpath::detail::experts
