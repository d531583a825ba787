#pragma once

#include <towpath/experts/checkpoint/safetensors.hpp>

namespace towpath::detail::experts {

/// What precedes the tensors' data in one GGUF file.
struct gguf_header {
  /// Long texts and lists, such as a tokenizer's, are left out. A single number is a list of one.
  std::map<std::string, std::string> texts;
  std::map<std::string, std::vector<double>> numbers;
  /// Their types have GGML's names, and their shapes begin with the outermost axis. Their sizes
  /// depend on their types, so `bytes` is all that the file has from their offsets on.
  std::map<std::string, stored_tensor> tensors;

  static result<gguf_header> read(const checkpoint_file& file);
};

} // namespace towpath::detail::experts
