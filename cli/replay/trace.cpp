#include <towpath/cli/replay/trace.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/kv/limits.hpp>

#include <nlohmann/json.hpp>

namespace towpath::cli {
namespace {

constexpr std::uint64_t max_trace_bytes = gib;
constexpr std::size_t max_line_bytes = 16 * mib;

std::string describe(const nlohmann::json& value) {
  if (value.is_number_float())
    return fmt::format("the number {}, which is no 64-bit integer", value.dump());
  if (value.is_null())
    return "null";
  return value.is_array()    ? "a list"
         : value.is_object() ? "an object"
                             : fmt::format("a {}", value.type_name());
}

/// The library's message starts with its own code and a position in a one-line document.
std::string cause_of(const nlohmann::json::exception& problem) {
  std::string_view text = problem.what();
  const auto column = text.find("column ");
  text.remove_prefix(column != std::string_view::npos ? column : text.find(' ') + 1);
  return std::string{text.substr(0, std::min<std::size_t>(text.find("; last read"), 200))};
}

/// It knows the words of Anthropic's and OpenAI's APIs.
std::optional<stop_reason> stop_of(const nlohmann::json& request) {
  if (!request.contains("stop"))
    return std::nullopt;
  const auto& word = request["stop"];
  return word == "end_turn" || word == "stop"         ? stop_reason::end_of_turn
         : word == "tool_use" || word == "tool_calls" ? stop_reason::tool_call
         : word == "max_tokens" || word == "length"   ? stop_reason::length
                                                      : stop_reason::unknown;
}

result<trace_request> parse_request(std::string_view line) {
  if (line.size() > max_line_bytes)
    return fail(errc::invalid_argument, "the line is longer than the limit of {}",
                format_size(max_line_bytes));
  // The parser would take it for the end of the input, and ignore the rest.
  if (line.find('\0') != std::string_view::npos)
    return fail(errc::invalid_argument, "not valid JSON: the line has a NUL byte");
  nlohmann::json object;
  try {
    object = nlohmann::json::parse(line);
  } catch (const nlohmann::json::exception& problem) {
    return fail(errc::invalid_argument, "not valid JSON: {}", cause_of(problem));
  }
  if (!object.is_object())
    return fail(errc::invalid_argument, "each line must be a JSON object, found {}",
                describe(object));
  const auto ids = object.find("hash_ids");
  if (ids == object.end())
    return fail(errc::invalid_argument, "\"hash_ids\" is missing");
  const auto refuse = [](const nlohmann::json& found) {
    return fail(errc::invalid_argument, "\"hash_ids\" must be a list of integers, found {}",
                describe(found));
  };
  if (!ids->is_array())
    return refuse(*ids);
  if (ids->size() > kv::max_blocks_per_call)
    return fail(errc::invalid_argument, "\"hash_ids\" has {} ids; the limit is {}", ids->size(),
                kv::max_blocks_per_call);
  trace_request request{.stop = stop_of(object)};
  for (const auto& id : *ids) {
    if (!id.is_number_integer())
      return refuse(id);
    request.ids.push_back(id.get<std::uint64_t>());
  }
  return request;
}

} // namespace

result<std::vector<trace_request>> read_trace(const std::string& path) {
  TOWPATH_TRY(text, read_text_file(path, max_trace_bytes));
  std::vector<trace_request> requests;
  std::size_t number = 0;
  for (std::size_t begin = 0; begin < text.size();) {
    const auto end = std::min(text.find('\n', begin), text.size());
    const auto line = std::string_view{text}.substr(begin, end - begin);
    begin = end + 1;
    ++number;
    if (trim(line).empty())
      continue;
    auto request = parse_request(line);
    if (!request)
      return about(fmt::format("{}:{}", path, number), request.error());
    requests.push_back(std::move(*request));
  }
  if (requests.empty())
    return fail(errc::invalid_argument, "{}: the trace has no requests", path);
  return requests;
}

} // namespace towpath::cli
