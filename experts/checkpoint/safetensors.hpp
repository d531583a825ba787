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
};

/// Opens a file of the checkpoint by its name. `not_found` means that there is none.
using file_opener = std::function<result<checkpoint_file>(const std::string& name)>;

file_opener files_in(const std::string& folder);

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

/// The tensors of one file or of an index's shards. A shard is opened when it is first needed.
class tensor_directory {
public:
  static result<tensor_directory> open(file_opener open_file);

  bool contains(const std::string& name) const { return shard_of_.contains(name); }

  /// It lies within its file.
  result<stored_tensor> find(const std::string& name);

private:
  status read_shard(const std::string& shard);

  file_opener open_file_;
  std::map<std::string, std::string> shard_of_;
  std::map<std::string, std::map<std::string, stored_tensor>> shards_;
};

/// The text of a JSON file of the checkpoint.
result<std::string> read_whole(const file_opener& open_file, const std::string& name);

} // namespace towpath::detail::experts
