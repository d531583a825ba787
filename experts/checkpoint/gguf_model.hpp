#pragma once

#include <towpath/experts/checkpoint/gguf_header.hpp>
#include <towpath/experts/checkpoint/matrix_source.hpp>

namespace towpath::detail::experts {

/// The experts of a model in one GGUF file, or in the parts of a split one.
class gguf_model {
public:
  /// It needs the first part, which has the metadata. Another that is missing is an error only for
  /// the experts in it.
  static result<gguf_model> open(const file_opener& open_file);

  const model_config& config() const { return config_; }

  result<expert_source> locate(expert_id id) const;

private:
  status read_other_parts(const file_opener& open_file);
  status read_config();
  status read_limits();
  status read_layers(bool has_regular_layers);

  /// `key` lacks the architecture's name. Of a list, this is the largest.
  result<std::uint32_t> count(const std::string& key, std::uint32_t least, std::uint32_t most,
                              std::optional<std::uint32_t> absent = {}) const;

  const stored_tensor* find(std::uint32_t layer, std::string_view name) const;

  std::string name_;
  /// The first part's, with the tensors of all.
  gguf_header header_;
  /// Why a part is missing, if one is.
  status whole_;
  model_config config_;
};

} // namespace towpath::detail::experts
