#pragma once

#include <towpath/core/result.hpp>

#include <string>

namespace towpath::detail::experts {

/// The path of a GGUF model, whose parts are named as in STEM-00001-of-00003.gguf if it is split.
struct gguf_path {
  /// Of any of the model's files.
  explicit gguf_path(const std::string& path);

  /// The model in `folder`, or in a folder within it, whose name ends in `tag`. That may be empty
  /// if there is only one. `not_found` means that there is no GGUF file at all.
  static result<gguf_path> find(const std::string& folder, const std::string& tag);

  result<std::string> part(std::uint32_t number) const;

  /// Without the parts' numbers and the extension.
  std::string stem;
  /// What follows the number of a part, or else the extension.
  std::string ending;
  bool is_split = false;
};

bool is_gguf_name(const std::string& name);

} // namespace towpath::detail::experts
