#pragma once

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <nlohmann/json.hpp>

namespace towpath::detail::experts {

using json = nlohmann::json;

/// What lies deeper than any checkpoint needs is left out, so that nothing recurses far.
inline result<json> parse_object(std::string_view text, std::string_view file) {
  constexpr int max_depth = 16;
  try {
    auto parsed =
        json::parse(text, [](int depth, json::parse_event_t, json&) { return depth <= max_depth; });
    if (!parsed.is_object())
      return fail(errc::invalid_argument, "{}: not a JSON object", file);
    return parsed;
  } catch (const json::exception& problem) {
    // The first words are the library's code, and the last repeat any amount of the input.
    const std::string_view reason = problem.what();
    return fail(
        errc::invalid_argument, "{}: not valid JSON:{}", file,
        printable(reason.substr(0, reason.find("; last read")).substr(reason.find(']') + 1, 200)));
  }
}

/// Empty if there is no such text.
inline std::string text_in(const json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

} // namespace towpath::detail::experts
