#pragma once

#include <towpath/core/result.hpp>
#include <towpath/kv/stop_reason.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace towpath::cli {

/// Each id of a trace stands for this many tokens.
inline constexpr std::uint32_t trace_block_tokens = 512;

/// The ids of one request's blocks. Equal ids mean equal prefixes.
using trace_ids = std::vector<std::uint64_t>;

struct trace_request {
  trace_ids ids;
  /// Nothing if the trace does not say why answers stopped.
  std::optional<stop_reason> stop{};
};

/// Reads JSON lines, each with a list `hash_ids`. An error names the file, the line and the cause.
result<std::vector<trace_request>> read_trace(const std::string& path);

/// Interleaved conversations that share a few system prompts and grow with every turn.
std::vector<trace_request> generate_chats(std::uint64_t seed);

} // namespace towpath::cli
