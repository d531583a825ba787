#pragma once

#include <towpath/core/fail.hpp>

#include <nlohmann/json.hpp>

namespace towpath::moe {

using json = nlohmann::json;

/// What lies deeper than any checkpoint needs is left out, so that nothing recurses far.
inline result<json> parse_object(std::string_view text, std::string_view file) {
  constexpr int most_depth = 16;
  auto parsed = json::parse(
      text, [](int depth, json::parse_event_t, json&) { return depth <= most_depth; }, false);
  if (!parsed.is_object())
    return fail(errc::invalid_argument, "{}: not a JSON object", file);
  return parsed;
}

} // namespace towpath::moe
