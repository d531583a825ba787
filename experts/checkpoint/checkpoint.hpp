#pragma once

#include <towpath/experts/checkpoint/matrix_source.hpp>

#include <set>

namespace towpath::detail::experts {

/// The experts of a model that is stored as safetensors with a config.json. Thread-safe.
class checkpoint {
public:
  /// Checks the tensors of every expert, and reads a few values of each. With `quantised`, experts
  /// load in that format.
  static result<std::shared_ptr<checkpoint>> open(const file_opener& open_file,
                                                  std::optional<weight_format> quantised = {});

  /// The two halves of the above. The first fails for experts that no host computes as transformers
  /// does, and the second for files that cannot be read. `changes` is as for `model_config::parse`.
  static result<model_config> read_config(const file_opener& open_file,
                                          std::string_view changes = {});
  static result<std::shared_ptr<checkpoint>> open(const file_opener& open_file, model_config config,
                                                  std::optional<weight_format> quantised);

  const model_config& config() const { return config_; }

  /// That of its largest expert.
  const expert_shape& shape() const { return shape_; }

  /// Those that its matrices have in memory.
  const std::set<weight_format>& formats() const { return formats_; }

  /// What one takes in memory, or zero if the model has no such expert.
  std::size_t bytes_of(expert_id id) const;

  /// Of the sizes and those few values, so that hosts of different experts can tell that they have
  /// one model. It is the same however the tensors are named and stacked.
  std::uint64_t fingerprint() const { return fingerprint_; }

  /// The fingerprint that an expert has when it is loaded. It reads all of its values.
  result<std::uint64_t> fingerprint_of(expert_id id) const;

  result<expert_ptr> load(expert_id id) const;

private:
  status survey();
  expert_shape shape_of(const expert_source& source, std::uint32_t layer) const;

  model_config config_;
  std::optional<weight_format> quantised_;
  expert_shape shape_;
  std::set<weight_format> formats_;
  std::map<expert_id, std::size_t> bytes_;
  std::uint64_t fingerprint_ = 0;
  tensor_directory tensors_;
};

} // namespace towpath::detail::experts
