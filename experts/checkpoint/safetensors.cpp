#include <towpath/experts/checkpoint/safetensors.hpp>

#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/checkpoint/json.hpp>
#include <towpath/experts/checkpoint/layout.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

// The format's own limit.
constexpr std::uint64_t max_header_bytes = 100'000'000;

bool stays_in_folder(const std::string& name) {
  return !name.starts_with('/') && name.find('\0') == std::string::npos &&
         std::ranges::count(split(name, '/'), "..") == 0;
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
  if (length == 0)
    return fail(errc::invalid_argument, "it starts with zeros, as an unfinished download does");
  if (length > max_header_bytes) {
    const auto kind = kind_of_file({reinterpret_cast<const char*>(&length), sizeof length});
    return fail(errc::invalid_argument, "it is no safetensors file{}{}",
                kind.empty() ? "" : ", but ", kind);
  }
  if (length > file.size - sizeof length)
    return fail(errc::invalid_argument, "the file is truncated within its header");
  std::string text(length, '\0');
  TOWPATH_CHECK(file.read(sizeof length, std::as_writable_bytes(std::span{text})));
  return text;
}

} // namespace

std::string_view kind_of_file(std::string_view start) {
  if (start.starts_with("version "))
    return "a Git LFS pointer; run `git lfs pull`";
  if (start.starts_with("GGUF"))
    return "a GGUF file; give it a name that ends in .gguf, and serve that file";
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\x02"))
    return "a PyTorch pickle, which is not supported; save the model again with save_pretrained";
  return start.starts_with('<') ? "a web page; download it again" : "";
}

result<std::string> read_whole(const file_opener& open_file, const std::string& name) {
  TOWPATH_TRY(file, open_file(name));
  if (file.size > max_header_bytes)
    return fail(errc::invalid_argument, "{} is over the limit of {}", file.name,
                format_size(max_header_bytes));
  std::string text(file.size, '\0');
  if (const auto read = file.read(0, std::as_writable_bytes(std::span{text})); !read)
    return about(file.name, read.error());
  if (const auto kind = kind_of_file(text); !kind.empty())
    return fail(errc::invalid_argument, "{} is {}", file.name, kind);
  return decode_text(std::move(text), file.name);
}

error stored_tensor::blame(std::string_view problem) const {
  return fail(errc::invalid_argument, "{}: tensor {}: {}", file->name, printable(name), problem);
}

status stored_tensor::read(std::uint64_t at, std::span<std::byte> into) const {
  const auto done = file->read(offset + at, into);
  return done ? done : blame(done.error().message);
}

result<tensor_directory> tensor_directory::open(const file_opener& open_file,
                                                const std::string& named) {
  if (!stays_in_folder(named))
    return fail(errc::invalid_argument,
                "\"transformers_weights\" is {}, which is not a file of this folder", quote(named));
  tensor_directory made;
  made.name_ = named;
  if (named.empty()) {
    const auto single = open_file(single_file);
    made.name_ = !single && single.error().code == errc::not_found ? index_file : single_file;
  }
  TOWPATH_CHECK(made.name_.ends_with(".json") ? made.read_index(open_file)
                                              : made.read_shard(open_file, made.name_));
  return made;
}

/// To transformers an index is only a list of shards. It takes each tensor from the last of them,
/// by name, that has it.
status tensor_directory::read_index(const file_opener& open_file) {
  TOWPATH_TRY(text, read_whole(open_file, name_));
  TOWPATH_TRY(index, parse_object(text, printable(name_)));
  if (!index["weight_map"].is_object())
    return fail(errc::invalid_argument, "{}: it has no \"weight_map\"", printable(name_));
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : index["weight_map"].items()) {
    const auto* file = shard.get_ptr<const std::string*>();
    if (file == nullptr || !stays_in_folder(*file))
      return fail(errc::invalid_argument, "{}: tensor {} is not in a file of this folder",
                  printable(name_), quote(name));
    if (auto& listed = shards[*file]; may_be_of_an_expert(name))
      listed.push_back(name);
  }
  for (const auto& [shard, listed] : shards)
    if (const auto read = read_shard(open_file, shard); !read)
      for (const auto& name : listed)
        tensors_.insert_or_assign(name,
                                  about("looking for tensor " + printable(name), read.error()));
  return {};
}

status tensor_directory::read_shard(const file_opener& open_file, const std::string& shard) {
  TOWPATH_TRY(opened, open_file(shard));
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
  for (auto& [name, tensor] : tensors)
    if (may_be_of_an_expert(name))
      tensors_.insert_or_assign(name, std::move(tensor));
  return {};
}

result<stored_tensor> tensor_directory::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end())
    return fail(errc::invalid_argument, "{} has no tensor {}", printable(name_), name);
  return found->second;
}

bool tensor_directory::has_matrix(const std::string& name) const {
  return contains(name) || contains(name + "_blocks") || contains(name + "_packed") ||
         (name.ends_with(".weight") && contains(name.substr(0, name.rfind('.')) + ".qweight"));
}

std::string tensor_directory::first_under(const std::string& start) const {
  const auto first = tensors_.lower_bound(start);
  return first != tensors_.end() && first->first.starts_with(start) ? first->first : "";
}

std::vector<std::string> tensor_directory::names_under(const std::string& start) const {
  std::vector<std::string> names;
  for (auto each = tensors_.lower_bound(start);
       each != tensors_.end() && each->first.starts_with(start); ++each)
    names.push_back(each->first);
  return names;
}

} // namespace towpath::detail::experts
