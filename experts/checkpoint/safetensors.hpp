#pragma once

#include <towpath/core/result.hpp>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace towpath::detail::experts {

/// A file of a checkpoint. It is read and not mapped, so that it takes none of our memory, and so
/// that its shrinking is an error and no fault.
struct checkpoint_file {
  std::string name;
  std::uint64_t size = 0;
  /// Thread-safe. Fills all of the span, or fails.
  std::function<status(std::uint64_t offset, std::span<std::byte>)> read;
  /// Whether it has been written to since it was opened. It may be empty.
  std::function<bool()> has_changed = {};
};

/// Opens a file of the checkpoint by its name. `not_found` means that there is none.
using file_opener = std::function<result<checkpoint_file>(const std::string& name)>;

/// `location` is a folder, a GGUF file, or the ORG/NAME of a model in the Hugging Face hub's local
/// cache. With `:TAG`, a folder or a name stands for the GGUF file in it that has that tag. The
/// error for a file that is missing names the format that is there instead.
file_opener files_in(const std::string& location);

/// The folder's or the file's name, or ORG/NAME in the hub's cache.
std::string model_name_at(const std::string& location);

inline constexpr const char* config_file = "config.json";
inline constexpr const char* single_file = "model.safetensors";
inline constexpr const char* index_file = "model.safetensors.index.json";

/// The name by which a `file_opener` gives a part of a GGUF model, from 1 on. No checkpoint of
/// another kind has a first part.
inline std::string gguf_part(std::uint32_t number) {
  return std::string(1, '\0') + std::to_string(number);
}

struct stored_tensor {
  std::string name;
  std::shared_ptr<const checkpoint_file> file;
  /// As safetensors names it, such as "BF16".
  std::string type;
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  /// Puts the file and the tensor in front of `problem`.
  error blame(std::string_view problem) const;

  status read(std::uint64_t at, std::span<std::byte> into) const;
};

/// The tensors that may belong to experts, of one file or of an index's shards.
class tensor_directory {
public:
  /// Takes the files that transformers takes: `named` unless it is empty, or else the single file,
  /// or else the index. A shard that cannot be read is an error only for the tensors in it.
  static result<tensor_directory> open(const file_opener& open_file, const std::string& named = {});

  bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// Whether it has the matrix that would have this name as floats, in any quantised form too.
  bool has_matrix(const std::string& name) const;

  /// It lies within its file.
  result<stored_tensor> find(const std::string& name) const;

  /// The first name with this start, which is empty if there is none, and all such names.
  std::string first_under(const std::string& start) const;
  std::vector<std::string> names_under(const std::string& start) const;

private:
  status read_index(const file_opener& open_file);
  status read_shard(const file_opener& open_file, const std::string& shard);

  /// The single file or the index.
  std::string name_;
  std::map<std::string, result<stored_tensor>> tensors_;
};

/// What a file is by its first bytes, if that is something that is often mistaken for weights.
std::string_view kind_of_file(std::string_view start);

/// The text of a JSON file of the checkpoint.
result<std::string> read_whole(const file_opener& open_file, const std::string& name);

} // namespace towpath::detail::experts
