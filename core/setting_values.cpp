#include <towpath/core/setting_values.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath {

result<bool> parse_switch(std::string_view text) {
  const std::vector<std::string> words{"false", "off", "no", "0", "true", "on", "yes", "1"};
  const auto found = std::ranges::find(words, lower_case(text));
  if (found == words.end())
    return fail(errc::invalid_argument, "{} is neither true nor false", quote(text));
  return found - words.begin() >= std::ssize(words) / 2;
}

result<std::string> parse_text(std::string_view text) {
  return std::string{text};
}

result<std::uint32_t> parse_number(std::string_view text) {
  TOWPATH_TRY(number, parse_count(text, 0, UINT32_MAX));
  return static_cast<std::uint32_t>(number);
}

result<std::string> parse_url(std::string_view text) {
  if (trim(text).empty())
    return fail(errc::invalid_argument, "the URL is empty");
  return std::string{trim(text)};
}

std::string value_in(const std::map<std::string, std::string>& settings, const std::string& key) {
  const auto found = settings.find(key);
  return found == settings.end() ? "" : found->second;
}

std::vector<std::string> list_in(const std::map<std::string, std::string>& settings,
                                 const std::string& key) {
  if (settings.contains(key))
    return {settings.at(key)};
  std::vector<std::string> items;
  for (auto next = settings.find(key + ".0"); next != settings.end();
       next = settings.find(fmt::format("{}.{}", key, items.size())))
    items.push_back(next->second);
  return items;
}

void add_list(std::map<std::string, std::string>& settings, const std::string& key,
              const std::vector<std::string>& items) {
  for (std::size_t at = 0; at < items.size(); ++at)
    settings[fmt::format("{}.{}", key, at)] = items[at];
}

} // namespace towpath
