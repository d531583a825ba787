#pragma once

#include <towpath/experts/grpc/messages.hpp>

// The request and reply of Expert Kit's second protocol, the Execute call. docs/formats.md
// describes them.
namespace towpath::detail::experts::kit {

inline constexpr const char* execute_method = "/ek.worker.v2.ComputationService/Execute";

/// What a worker of this protocol was configured with. It refuses any call that differs.
struct execute_settings {
  std::uint64_t instance = 1;
  std::uint32_t top_k = 1;
  std::uint32_t max_tokens = 256;
};

/// Each checks all that needs no model. Spans point into `message`.
result<request> decode_execute_request(std::string_view message);

/// The values of the weighted sums, or the worker's refusal.
result<std::span<const std::byte>> decode_execute_reply(std::string_view message);

/// Gives each token one of `experts` with the weight 1, so that its sum is that expert's row. The
/// message ends in room for the tokens, for the caller to fill.
std::string encode_execute_request(const execute_settings& worker, std::uint32_t layer,
                                   std::span<const std::uint32_t> experts, dtype type,
                                   std::size_t hidden);

/// It ends in `bytes` of room for the sums.
std::string encode_execute_reply(std::size_t bytes);

/// Tells a client to take these experts' tokens elsewhere.
std::string encode_not_ready(std::span<const std::uint32_t> experts, const std::string& reason);

} // namespace towpath::detail::experts::kit
