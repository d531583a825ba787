#pragma once

#include <towpath/core/dtype.hpp>
#include <towpath/experts/weights/expert.hpp>

#include <span>
#include <vector>

// The request and reply of Expert Kit's first protocol, the Forward call. docs/formats.md
// describes them.
namespace towpath::detail::experts::kit {

inline constexpr const char* forward_method = "/ek.worker.v1.ComputationService/Forward";

/// Keys of a call's metadata.
inline constexpr const char* traceparent_key = "traceparent";
inline constexpr const char* tracestate_key = "tracestate";
inline constexpr const char* request_id_key = "towpath-request-id-bin";

/// Floats within a message, at any alignment.
struct tensor {
  dtype type = dtype::f32;
  std::vector<std::uint64_t> shape;
  std::span<const std::byte> values;
};

/// Stands for the id -1, whose row of the reply is zeros.
inline constexpr std::uint32_t skipped = UINT32_MAX;

/// A call of either protocol.
struct request {
  /// Forward has these two only if it has experts, and Execute names no model.
  std::string model;
  std::uint32_t layer = 0;
  std::size_t top_k = 0;
  /// `top_k` for each token.
  std::vector<std::uint32_t> experts;
  /// [tokens, hidden]
  tensor x;
  /// Only Execute has them: a float for each of `experts`.
  std::span<const std::byte> weights;
};

/// Each checks all that needs no model. Spans point into `message`.
result<request> decode_request(std::string_view message);
result<tensor> decode_reply(std::string_view message);

/// Both end in room for the tensor's values, for the caller to fill.
std::string encode_request(const std::string& model, expert_id expert, dtype type,
                           std::size_t tokens, std::size_t hidden);
std::string encode_reply(dtype type, std::size_t tokens, std::size_t top_k, std::size_t hidden);

/// Copies `count` floats, and rounds or widens them if the types differ.
void convert(const std::byte* from, dtype from_type, std::byte* to, dtype to_type,
             std::size_t count);

/// The last `bytes` of `message`.
inline std::byte* tail_of(std::string& message, std::size_t bytes) {
  return reinterpret_cast<std::byte*>(message.data()) + (message.size() - bytes);
}

} // namespace towpath::detail::experts::kit
