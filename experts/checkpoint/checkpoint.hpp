#pragma once

#include <towpath/experts/checkpoint/matrix_source.hpp>
#include <towpath/experts/outline.hpp>

#include <set>

namespace towpath::detail::experts {

using expert_locator = std::function<result<expert_source>(expert_id)>;

struct described_checkpoint {
  model_config config;
  /// It gives `not_found` for an expert whose file is missing.
  result<expert_locator> locator;
};

/// The experts of a model that is stored as safetensors with a config.json, or as GGUF.
/// Thread-safe.
class checkpoint {
public:
  /// Checks the tensors of every expert whose files are there, and reads a few values of each. With
  /// `quantised`, experts load in that format.
  static result<std::shared_ptr<checkpoint>> open(const file_opener& open_file,
                                                  std::optional<weight_format> quantised = {});

  /// The two halves of the above. The first fails for experts that no host computes as transformers
  /// does, and the second for files that cannot be read. `changes` is as for `model_config::parse`.
  static result<described_checkpoint> describe(const file_opener& open_file,
                                               std::string_view changes = {});
  static result<std::shared_ptr<checkpoint>> open(described_checkpoint described,
                                                  std::optional<weight_format> quantised);

  /// Says why not, unless the files of all experts are there.
  const status& is_whole() const { return whole_; }

  const model_config& config() const { return config_; }

  /// That of its largest expert.
  const expert_shape& shape() const { return shape_; }

  /// Those that its matrices have in memory.
  const std::set<weight_format>& formats() const { return formats_; }

  /// Or why the expert cannot be loaded.
  result<expert_shape> shape_of(expert_id id) const;

  /// Of the sizes and those few values, so that hosts of different experts can tell that they have
  /// one model. It is the same however the tensors are named and stacked. Without all files it is
  /// the `outline`.
  std::uint64_t fingerprint() const { return whole_ ? fingerprint_ : outline_; }
  std::uint64_t outline() const { return outline_; }

  /// The fingerprint that an expert has when it is loaded. It reads all of its values.
  result<std::uint64_t> fingerprint_of(expert_id id) const;

  /// `blank` is null, or a new expert of its shape.
  result<expert_ptr> load(expert_id id, std::shared_ptr<expert> blank = nullptr) const;

private:
  status survey();
  expert_shape shape_in(const expert_source& source, std::uint32_t layer) const;

  model_config config_;
  std::optional<weight_format> quantised_;
  expert_shape shape_;
  std::set<weight_format> formats_;
  std::map<expert_id, expert_shape> shapes_;
  std::uint64_t fingerprint_ = 0;
  std::uint64_t outline_ = 0;
  status whole_;
  expert_locator locate_;
};

} // namespace towpath::detail::experts
