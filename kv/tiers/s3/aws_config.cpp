#include <towpath/kv/tiers/s3/aws_config.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>
#include <sstream>

#include <unistd.h>

namespace towpath::kv::s3 {
namespace {

/// By title, which is a profile's bare name, or "services NAME".
using aws_file = std::map<std::string, aws_profile::section>;

std::string_view without_quotes(std::string_view text) {
  const bool is_quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') &&
                         text.find(text[0], 1) == text.size() - 1;
  return is_quoted ? text.substr(1, text.size() - 2) : text;
}

std::string title_in(std::string_view line) {
  const auto title = trim(line.substr(1, line.find(']') - 1));
  const auto blank = std::min(title.find_first_of(" \t"), title.size());
  const auto kind = title.substr(0, blank);
  const auto name = without_quotes(trim(title.substr(blank)));
  if (name.empty() || (kind != "profile" && kind != "services"))
    return std::string{title};
  return (kind == "services" ? "services " : "") + std::string{name};
}

aws_file parse(const std::string& text) {
  aws_file sections;
  aws_profile::section outside;
  auto* values = &outside;
  // The last key with no value, under which others may be indented.
  std::string outer;
  std::size_t outer_indent = 0;
  std::istringstream lines{text};
  for (std::string whole; std::getline(lines, whole);) {
    const auto line = trim(whole);
    const auto mark = line.find_first_of("=:");
    if (line.starts_with('[')) {
      values = &sections[title_in(line)];
      outer.clear();
    } else if (mark != std::string_view::npos && line[0] != '#' && line[0] != ';') {
      const auto indent = static_cast<std::size_t>(line.data() - whole.data());
      const auto key = lower_case(trim(line.substr(0, mark)));
      auto value = line.substr(mark + 1);
      for (const auto* comment : {" #", " ;", "\t#", "\t;"})
        value = value.substr(0, value.find(comment));
      // A command's quotes are for the shell.
      value = key == "credential_process" ? trim(value) : without_quotes(trim(value));
      const bool is_inner = !outer.empty() && indent > outer_indent;
      (*values)[is_inner ? fmt::format("{}.{}", outer, key) : key] = value;
      if (!is_inner) {
        outer = value.empty() ? key : "";
        outer_indent = indent;
      }
    }
  }
  return sections;
}

result<aws_file> read_file(const char* path_variable, const char* file) {
  const auto path =
      expand_path(first_of({variable(path_variable), home_folder() + "/.aws/" + file}));
  if (!path)
    return about(path_variable, path.error());
  if (::access(path->c_str(), F_OK) != 0)
    return aws_file{};
  TOWPATH_TRY(text, read_text_file(*path, mib));
  return parse(text);
}

} // namespace

std::string variable(const char* name) {
  return std::string{trim(environment_variable(name))};
}

std::string first_of(std::initializer_list<std::string> values) {
  const auto* found = std::ranges::find_if(values, [](const auto& each) { return !each.empty(); });
  return found != values.end() ? *found : "";
}

result<aws_profile> aws_profile::read(const std::string& name) {
  TOWPATH_TRY(config, read_file("AWS_CONFIG_FILE", "config"));
  aws_profile found{
      first_of({name, variable("AWS_PROFILE"), variable("AWS_DEFAULT_PROFILE"), "default"})};
  found.exists = config.contains(found.name);
  found.config = config[found.name];
  for (const auto& [key, value] : config["services " + value_in(found.config, "services")])
    found.config[key] = value;
  // Keys in the variables need no credentials file, so one that cannot be read is then no error.
  auto credentials = read_file("AWS_SHARED_CREDENTIALS_FILE", "credentials");
  if (!credentials)
    return name.empty() && !variable("AWS_ACCESS_KEY_ID").empty() ? result<aws_profile>{found}
                                                                  : credentials.error();
  found.exists = found.exists || credentials->contains(found.name);
  found.credentials = (*credentials)[found.name];
  return found;
}

std::string aws_profile::operator[](const std::string& key) const {
  return first_of({value_in(credentials, key), value_in(config, key)});
}

std::string aws_profile::endpoint_of(const std::string& service) const {
  return first_of({variable(service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS"),
                   variable("AWS_ENDPOINT_URL"), (*this)[service + ".endpoint_url"],
                   (*this)["endpoint_url"]});
}

std::string amazon_host(const std::string& service, const std::string& region) {
  return fmt::format("{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

} // namespace towpath::kv::s3
