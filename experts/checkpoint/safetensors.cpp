#include <towpath/experts/checkpoint/safetensors.hpp>

#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/checkpoint/json.hpp>

#include <fcntl.h>
#include <sys/stat.h>

namespace towpath::detail::experts {
namespace {

constexpr const char* single_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";

// The format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;

status read_exactly(int file, std::uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    const auto count = ::pread(file, into.data(), into.size(), static_cast<off_t>(offset));
    if (count == 0)
      return fail(errc::invalid_argument, "the file is truncated");
    if (count < 0 && errno != EINTR)
      return fail_errno(errc::io, "cannot read it");
    offset += std::max<ssize_t>(count, 0);
    into = into.subspan(std::max<ssize_t>(count, 0));
  }
  return {};
}

std::optional<std::vector<std::int64_t>> counts_in(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array())
    return std::nullopt;
  std::vector<std::int64_t> counts;
  for (const auto& each : *list) {
    if (!each.is_number_unsigned() || each.get<std::uint64_t>() > INT64_MAX / 2)
      return std::nullopt;
    counts.push_back(each.get<std::int64_t>());
  }
  return counts;
}

result<std::string> read_header(const checkpoint_file& file) {
  std::uint64_t length = 0;
  TOWPATH_CHECK(file.read(0, std::as_writable_bytes(std::span{&length, 1})));
  if (length > max_header_bytes)
    return fail(errc::invalid_argument, "it is no safetensors file; a Git LFS pointer, perhaps");
  if (length > file.size - sizeof length)
    return fail(errc::invalid_argument, "the file is truncated within its header");
  std::string text(length, '\0');
  TOWPATH_CHECK(file.read(sizeof length, std::as_writable_bytes(std::span{text})));
  return text;
}

} // namespace

file_opener files_in(const std::string& folder) {
  return [folder](const std::string& name) -> result<checkpoint_file> {
    const auto path = folder + '/' + name;
    const auto file =
        std::make_shared<unique_fd>(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat facts {};
    if (!*file || ::fstat(file->get(), &facts) != 0)
      return fail_errno(errno == ENOENT ? errc::not_found : errc::invalid_argument,
                        "cannot open {}", printable(path));
    return checkpoint_file{printable(path), static_cast<std::uint64_t>(facts.st_size),
                           [file](std::uint64_t offset, std::span<std::byte> into) {
                             return read_exactly(file->get(), offset, into);
                           }};
  };
}

result<std::string> read_whole(const file_opener& open_file, const std::string& name) {
  TOWPATH_TRY(file, open_file(name));
  if (file.size > max_header_bytes)
    return fail(errc::invalid_argument, "{} is over the limit of {}", file.name,
                format_size(max_header_bytes));
  std::string text(file.size, '\0');
  if (const auto read = file.read(0, std::as_writable_bytes(std::span{text})); !read)
    return about(file.name, read.error());
  return decode_text(std::move(text), file.name);
}

error stored_tensor::blame(std::string_view problem) const {
  return fail(errc::invalid_argument, "{}: tensor {}: {}", file->name, printable(name), problem);
}

status stored_tensor::read(std::uint64_t at, std::span<std::byte> into) const {
  const auto done = file->read(offset + at, into);
  return done ? done : blame(done.error().message);
}

result<tensor_directory> tensor_directory::open(file_opener open_file) {
  tensor_directory made;
  made.open_file_ = std::move(open_file);
  const auto text = read_whole(made.open_file_, index_file);
  if (!text && text.error().code == errc::not_found) {
    TOWPATH_CHECK(made.read_shard(single_file));
    for (const auto& [name, tensor] : made.shards_[single_file])
      made.shard_of_[name] = single_file;
    return made;
  }
  TOWPATH_CHECK(text);
  TOWPATH_TRY(index, parse_object(*text, index_file));
  if (!index["weight_map"].is_object())
    return fail(errc::invalid_argument, "{}: it has no \"weight_map\"", index_file);
  for (const auto& [name, shard] : index["weight_map"].items()) {
    const auto* file = shard.get_ptr<const std::string*>();
    if (file == nullptr || file->find_first_of(std::string_view{"/\0", 2}) != std::string::npos)
      return fail(errc::invalid_argument, "{}: tensor {} is not in a file of this folder",
                  index_file, quote(name));
    made.shard_of_[name] = *file;
  }
  return made;
}

status tensor_directory::read_shard(const std::string& shard) {
  TOWPATH_TRY(opened, open_file_(shard));
  const auto file = std::make_shared<const checkpoint_file>(std::move(opened));
  const auto text = read_header(*file);
  if (!text)
    return about(file->name, text.error());
  TOWPATH_TRY(header, parse_object(*text, file->name + ": its header"));
  std::map<std::string, stored_tensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__")
      continue;
    auto& tensor = tensors[name] = {name, file};
    const auto shape = counts_in(entry, "shape");
    const auto ends = counts_in(entry, "data_offsets");
    if (!shape || !ends || ends->size() != 2 || (*ends)[0] > (*ends)[1] ||
        !entry["dtype"].is_string())
      return tensor.blame("its dtype, shape or offsets are malformed");
    tensor.type = entry["dtype"];
    tensor.shape = *shape;
    tensor.offset = sizeof(std::uint64_t) + text->size() + (*ends)[0];
    tensor.bytes = (*ends)[1] - (*ends)[0];
    if (tensor.offset + tensor.bytes > file->size)
      return tensor.blame(fmt::format("the file is truncated: it has {} bytes, and needs {}",
                                      file->size, tensor.offset + tensor.bytes));
  }
  shards_[shard] = std::move(tensors);
  return {};
}

result<stored_tensor> tensor_directory::find(const std::string& name) {
  const auto shard = shard_of_.find(name);
  if (shard == shard_of_.end())
    return fail(errc::invalid_argument, "{} has no tensor {}",
                shards_.contains(single_file) ? single_file : index_file, name);
  if (!shards_.contains(shard->second))
    if (const auto read = read_shard(shard->second); !read)
      return about("looking for tensor " + name, read.error());
  const auto& tensors = shards_[shard->second];
  const auto found = tensors.find(name);
  if (found == tensors.end())
    return fail(errc::invalid_argument, "{} has no tensor {}, although the index says so",
                printable(shard->second), name);
  return found->second;
}

} // namespace towpath::detail::experts
