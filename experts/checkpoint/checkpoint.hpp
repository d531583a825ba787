#pragma once

#include <towpath/experts/checkpoint/matrix_source.hpp>

#include <mutex>

namespace towpath::detail::experts {

/// The experts of a model that is stored as safetensors with a config.json. Thread-safe.
class checkpoint {
public:
  /// Checks the tensors of every expert, and reads a few values of each. With `quantised`, experts
  /// load in that format.
  static result<std::shared_ptr<checkpoint>> open(const file_opener& open_file,
                                                  std::optional<weight_format> quantised = {});

  const model_config& config() const { return config_; }
  const expert_shape& shape() const { return shape_; }

  /// Of the sizes and those few values, so that hosts of different experts can tell that they have
  /// one model. It is the same however the tensors are named and stacked.
  std::uint64_t fingerprint() const { return fingerprint_; }

  result<expert_ptr> load(expert_id id);

private:
  result<expert_source> source_of(expert_id id);
  status survey();

  model_config config_;
  expert_shape shape_;
  std::uint64_t fingerprint_ = 0;
  std::mutex mutex_;
  tensor_directory tensors_;
};

} // namespace towpath::detail::experts
