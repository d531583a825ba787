#include <towpath/experts/checkpoint/gguf_names.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <filesystem>
#include <map>

#include <fnmatch.h>

namespace towpath::detail::experts {

namespace fs = std::filesystem;

bool is_gguf_name(const std::string& name) {
  return lower_case(name).ends_with(".gguf");
}

gguf_path::gguf_path(const std::string& path)
    : is_split(::fnmatch("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf",
                         path.c_str(), FNM_CASEFOLD) == 0) {
  const std::string_view own = is_split ? "-00001" : "";
  const std::string_view shared = is_split ? "-of-00003.gguf" : ".gguf";
  stem = path.substr(0, path.size() - own.size() - shared.size());
  ending = path.substr(path.size() - shared.size());
}

result<std::string> gguf_path::part(std::uint32_t number) const {
  if (!is_split && number != 1)
    return fail(errc::invalid_argument,
                "{} is part of a split model, so its name must end as in -00001-of-00003.gguf",
                printable(stem + ending));
  return is_split ? fmt::format("{}-{:05}{}", stem, number, ending) : stem + ending;
}

result<gguf_path> gguf_path::find(const std::string& folder, const std::string& tag) {
  std::map<std::string, gguf_path> all;
  std::error_code failed;
  for (fs::recursive_directory_iterator each{folder, fs::directory_options::skip_permission_denied,
                                             failed};
       !failed && each != fs::recursive_directory_iterator{}; each.increment(failed)) {
    const auto name = lower_case(each->path().filename().string());
    if (each.depth() == 1 || name.starts_with('.'))
      each.disable_recursion_pending();
    // Repositories keep a vision encoder and calibration data beside the model.
    if (is_gguf_name(name) && !name.starts_with('.') && name.find("mmproj") == std::string::npos &&
        name.find("imatrix") == std::string::npos) {
      const gguf_path model{each->path()};
      all.emplace(fs::path{model.stem}.lexically_relative(folder), model);
    }
  }
  if (all.empty())
    return fail(errc::not_found, "{} has no GGUF file", printable(folder));
  std::vector<std::string> names;
  std::vector<gguf_path> matches;
  for (const auto& [name, model] : all) {
    names.push_back(printable(name));
    const auto ends_in = [&tag, whole = '/' + lower_case(name)](char before) {
      return whole.ends_with(before + lower_case(tag));
    };
    if (tag.empty() || ends_in('-') || ends_in('.') || ends_in('/'))
      matches.push_back(model);
  }
  if (matches.size() == 1)
    return matches[0];
  return fail(errc::invalid_argument,
              "{} has the GGUF models {}; choose one by the end of its name, as in "
              "ORG/NAME:Q4_K_M, or give its file",
              printable(folder), join(names));
}

} // namespace towpath::detail::experts
