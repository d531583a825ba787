#include <towpath/experts/trace_context.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/request_id.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t parent_bytes = 55;
constexpr std::size_t max_parent_bytes = 128;
constexpr std::size_t max_state_bytes = 2048;

thread_local const trace_context* current_trace = nullptr;

bool is_header_text(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

/// A later version may add fields, behind a dash.
bool is_traceparent(std::string_view text) {
  if (text.size() < parent_bytes || text.size() > max_parent_bytes || !is_header_text(text))
    return false;
  for (std::size_t at = 0; at < parent_bytes; ++at) {
    const std::string_view allowed = at == 2 || at == 35 || at == 52 ? "-" : "0123456789abcdef";
    if (allowed.find(text[at]) == std::string_view::npos)
      return false;
  }
  const auto is_zero = [](std::string_view id) {
    return id.find_first_not_of('0') == std::string_view::npos;
  };
  return !text.starts_with("ff") && !is_zero(text.substr(3, 32)) && !is_zero(text.substr(36, 16)) &&
         (text.size() == parent_bytes || (!text.starts_with("00") && text[parent_bytes] == '-'));
}

} // namespace

status trace_context::check() const {
  if (!(parent.empty() && state.empty()) && !is_traceparent(parent))
    return fail(errc::invalid_argument,
                "the traceparent {} is not 00-TRACE-PARENT-FLAGS, with 32, 16 and 2 hex digits",
                quote(parent));
  if (state.size() > max_state_bytes || !is_header_text(state))
    return fail(errc::invalid_argument, "the tracestate {} must be printable ASCII, up to {} bytes",
                quote(state), max_state_bytes);
  return {};
}

trace_context trace_context::received(std::string parent, std::string state) {
  if (!is_traceparent(parent))
    return {};
  trace_context trace{std::move(parent), std::move(state)};
  if (!trace.check())
    trace.state.clear();
  return trace;
}

trace_context trace_context::current() {
  return current_trace != nullptr && !current_trace->parent.empty()
             ? *current_trace
             : received(scoped_request_id::current(), "");
}

scoped_trace::scoped_trace(const trace_context& trace)
    : previous_(std::exchange(current_trace, &trace)) {}

scoped_trace::~scoped_trace() {
  current_trace = previous_;
}

} // namespace towpath::detail::experts
