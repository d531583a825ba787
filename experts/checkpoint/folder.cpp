// Finds a checkpoint's files on disk, and says what is there instead when they are not.

#include <towpath/experts/checkpoint/safetensors.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/experts/checkpoint/gguf_names.hpp>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>

namespace towpath::detail::experts {
namespace {

namespace fs = std::filesystem;

struct other_format {
  const char* pattern;
  std::string_view words;
};

/// The first that matches a file counts.
constexpr std::array<other_format, 7> other_formats{{
    {"adapter_model.*", "a PEFT adapter without its base model; merge the two with "
                        "merge_and_unload, and serve what save_pretrained writes"},
    {"model.safetensors.index.*.json",
     "the index of a variant of the weights; rename it to model.safetensors.index.json"},
    {"model-*-of-*.safetensors",
     "a shard without its index; download model.safetensors.index.json too"},
    {"model.*.safetensors",
     "a variant of the weights; name it as \"transformers_weights\" in config.json"},
    {"consolidated*", "in Mistral's or Meta's own format, which is not supported; use the model's "
                      "files for transformers"},
    {"pytorch_model*.bin", "a PyTorch pickle, which is not supported; load the model with "
                           "transformers, and serve what save_pretrained writes"},
    {"*.distcp", "of a distributed PyTorch checkpoint, which is not supported; load the model with "
                 "transformers, and serve what save_pretrained writes"},
}};

/// Names the first of `files` that is in another format. Empty if none is.
std::string other_format_among(const std::set<std::string>& files) {
  for (const auto& [pattern, words] : other_formats)
    for (const auto& name : files)
      if (::fnmatch(pattern, name.c_str(), FNM_CASEFOLD) == 0)
        return fmt::format("{} is {}", printable(name), words);
  return {};
}

std::set<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  std::error_code failed;
  for (fs::directory_iterator each{folder, failed}; !failed && each != fs::directory_iterator{};
       each.increment(failed))
    names.insert(each->path().filename());
  return names;
}

/// As huggingface_hub finds it.
std::string hub_cache() {
  constexpr std::array<std::pair<const char*, const char*>, 4> places{
      {{"HF_HUB_CACHE", ""},
       {"HUGGINGFACE_HUB_CACHE", ""},
       {"HF_HOME", "/hub"},
       {"XDG_CACHE_HOME", "/huggingface/hub"}}};
  for (const auto& [variable, below] : places)
    if (const auto value = expand_path(environment_variable(variable)); value && !value->empty())
      return *value + below;
  return home_folder() + "/.cache/huggingface/hub";
}

bool is_hub_name(const std::string& location) {
  const auto is_word = [](const std::string& part) {
    return !part.empty() && part[0] != '.' && part[0] != '~';
  };
  const auto parts = split(location, '/');
  return parts.size() == 2 && std::ranges::all_of(parts, is_word);
}

/// The folder of the revision "main", if `repository` is a model's folder in the hub's cache.
std::optional<std::string> snapshot_in(const std::string& repository) {
  const auto revision = read_text_file(repository + "/refs/main", 1024);
  if (!revision)
    return std::nullopt;
  return fmt::format("{}/snapshots/{}", repository, trim(*revision));
}

result<std::string> folder_of(const std::string& location) {
  std::error_code ignored;
  const auto found = fs::status(location, ignored);
  if (fs::is_regular_file(found)) {
    const auto other = other_format_among({fs::path{location}.filename()});
    if (!other.empty() && !location.ends_with(".safetensors"))
      return fail(errc::invalid_argument, "{}", other);
    return fail(errc::invalid_argument,
                "{} is a file; give the folder that has config.json and the safetensors, or a file "
                "whose name ends in .gguf",
                printable(location));
  }
  if (found.type() != fs::file_type::not_found || !is_hub_name(location))
    return snapshot_in(location).value_or(location);
  auto name = location;
  name.replace(name.find('/'), 1, "--");
  if (auto snapshot = snapshot_in(hub_cache() + "/models--" + name))
    return std::move(*snapshot);
  return fail(errc::not_found,
              "{0} is no folder, and no model in the Hugging Face hub's cache at {1}; a host "
              "downloads nothing, so run `hf download {0}` first",
              printable(location), printable(hub_cache()));
}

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

/// A file that is replaced by a rename or a new link stays whole behind its descriptor. Only one
/// that is overwritten changes.
bool has_changed(int file, const struct stat& before) {
  struct stat now {};
  return ::fstat(file, &now) != 0 || now.st_size != before.st_size ||
         now.st_mtim.tv_sec != before.st_mtim.tv_sec ||
         now.st_mtim.tv_nsec != before.st_mtim.tv_nsec;
}

result<checkpoint_file> open_path(const std::string& path) {
  const auto file =
      std::make_shared<unique_fd>(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts {};
  if (!*file || ::fstat(file->get(), &facts) != 0)
    return fail_errno(errno == ENOENT ? errc::not_found : errc::invalid_argument, "cannot open {}",
                      printable(path));
  if (!S_ISREG(facts.st_mode))
    return fail(errc::not_found, "{} is not a file", printable(path));
  return checkpoint_file{printable(path), static_cast<std::uint64_t>(facts.st_size),
                         [file](std::uint64_t offset, std::span<std::byte> into) {
                           return read_exactly(file->get(), offset, into);
                         },
                         [file, facts] { return has_changed(file->get(), facts); }};
}

result<checkpoint_file> open_in(const std::string& folder, const std::string& name) {
  auto file = open_path(folder + '/' + name);
  if (file || file.error().code != errc::not_found)
    return file;
  std::error_code ignored;
  // The index is looked for last, so its error speaks for the single file too.
  const bool is_last = name == index_file;
  for (const auto& each : {name, std::string{is_last ? single_file : name}})
    if (const fs::path path = fs::path{folder} / each; fs::is_symlink(path, ignored))
      return fail(errc::not_found,
                  "{} is a link to a file that is not there; a snapshot of the hub's cache needs "
                  "the folder blobs beside it, so mount or copy the model's whole folder",
                  printable(path.string()));
  const auto names = is_last || name == config_file ? names_in(folder) : std::set<std::string>{};
  const auto other =
      names.contains(single_file) || names.contains(index_file) ? "" : other_format_among(names);
  if (!is_last && other.empty())
    return file;
  return fail(errc::not_found, "{} has no {}{}{}", printable(folder),
              is_last ? fmt::format("{} or {}", single_file, index_file) : name,
              other.empty() ? "" : ": ", other);
}

struct place {
  /// Empty for a GGUF file that was named by its path.
  std::string folder;
  std::optional<gguf_path> gguf;
};

result<place> place_of(const std::string& location) {
  std::error_code ignored;
  const bool exists = fs::exists(location, ignored);
  if (is_gguf_name(location) && !fs::is_directory(location, ignored) &&
      // Many of the hub's names end in -GGUF, but few in .gguf.
      (exists || !is_hub_name(location) || !folder_of(location)))
    return place{"", gguf_path{location}};
  const auto colon = location.rfind(':');
  const bool has_tag =
      !exists && colon != std::string::npos && location.find('/', colon) == std::string::npos;
  TOWPATH_TRY(folder, folder_of(has_tag ? location.substr(0, colon) : location));
  const auto names = names_in(folder);
  const auto is_weights = [](const std::string& name) {
    return name.ends_with(".safetensors") || name == index_file;
  };
  if (!has_tag && std::ranges::any_of(names, is_weights))
    return place{folder, {}};
  const auto gguf = gguf_path::find(folder, has_tag ? location.substr(colon + 1) : "");
  if (!gguf && (has_tag || gguf.error().code != errc::not_found))
    return gguf.error();
  return place{folder, gguf ? std::optional{*gguf} : std::nullopt};
}

result<checkpoint_file> open_part(const gguf_path& model, std::uint32_t number) {
  TOWPATH_TRY(path, model.part(number));
  auto file = open_path(path);
  if (file || number != 1)
    return file;
  return fail(errc::invalid_argument, "{}{}", file.error().message,
              model.is_split ? "; every host needs the first part, which has the metadata" : "");
}

} // namespace

file_opener files_in(const std::string& location) {
  return [found = place_of(location)](const std::string& name) -> result<checkpoint_file> {
    TOWPATH_CHECK(found);
    const bool is_part = name.starts_with(gguf_part(0)[0]);
    if (is_part != found->gguf.has_value())
      return fail(errc::not_found, "the checkpoint has no such file");
    return is_part ? open_part(*found->gguf, static_cast<std::uint32_t>(std::stoul(name.substr(1))))
                   : open_in(found->folder, name);
  };
}

std::string model_name_at(const std::string& location) {
  const auto found = place_of(location);
  if (found && found->folder.empty() && found->gguf)
    return fs::path{found->gguf->stem}.filename();
  std::error_code ignored;
  const auto path = fs::absolute((found ? found->folder : location) + "/.", ignored)
                        .lexically_normal()
                        .parent_path();
  // In the hub's cache, ORG/NAME lies in models--ORG--NAME/snapshots/REVISION.
  auto repository = path.parent_path().parent_path().filename().string();
  constexpr std::string_view mark = "models--";
  if (path.parent_path().filename() != "snapshots" || !repository.starts_with(mark))
    return path.filename();
  repository.erase(0, mark.size());
  if (const auto dashes = repository.find("--"); dashes != std::string::npos)
    repository.erase(dashes, 1)[dashes] = '/';
  return repository;
}

} // namespace towpath::detail::experts
