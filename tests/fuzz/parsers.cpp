// Feeds any bytes to everything that parses a peer's frames or a put's metadata. Whatever is
// accepted must encode to the same bytes again.

#include <towpath/core/checksum.hpp>
#include <towpath/experts/grpc/execute.hpp>
#include <towpath/experts/protocol.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/kv/leader/placement/placement_protocol.hpp>
#include <towpath/relay/protocol.hpp>
#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/relay_metadata.hpp>
#include <towpath/transports/shm/frame_pipe.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

namespace towpath {
namespace {

using input = std::span<const std::byte>;

template <class Message>
void expect_same(const result<Message>& decoded, input bytes) {
  if (decoded && !std::ranges::equal(encode(*decoded), bytes))
    std::abort();
}

/// A KV message drops the slots that its verb does not use, so only its second trip is exact.
void parse_kv_frame(input bytes) {
  if (const auto message = kv::decode_request(bytes)) {
    const auto blanked = encode(*message);
    if (blanked.size() > bytes.size() || encode(*kv::decode_request(blanked)) != blanked)
      std::abort();
  }
  for (auto number = 1; number <= static_cast<int>(kv::wire_verb::find_places); ++number) {
    const auto verb = static_cast<kv::wire_verb>(number);
    const auto blanked = kv::encode_reply(kv::decode_reply(verb, bytes));
    if (kv::encode_reply(kv::decode_reply(verb, blanked)) != blanked)
      std::abort();
  }
  static_cast<void>(kv::decode_members_notice(bytes));
}

/// With a true checksum, or the fuzzer would never get past it.
void parse_metadata(input bytes) {
  static_cast<void>(
      relay_metadata::parse({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  const auto checksum = checksum_of(bytes);
  std::string text = "towpath1:";
  for (const auto part : {bytes, input{std::as_bytes(std::span{&checksum, 1})}})
    for (const auto byte : part)
      text += fmt::format("{:02x}", static_cast<int>(byte));
  if (const auto parsed = relay_metadata::parse(text); parsed && parsed->serialize() != text)
    std::abort();
}

/// The gRPC port indexes an accepted request by its shape, with no further checks.
void expect_whole(const result<detail::experts::kit::request>& call, bool weighted) {
  if (!call)
    return;
  const auto& shape = call->x.shape;
  if (shape.size() != 2 || call->experts.size() != shape[0] * call->top_k ||
      call->x.values.size() != shape[0] * shape[1] * size_of(call->x.type) ||
      call->weights.size() != (weighted ? call->experts.size() * sizeof(float) : 0))
    std::abort();
}

/// Random bytes seldom get past the lengths, so a short input also damages a valid request of each
/// protocol.
void parse_grpc_message(input bytes) {
  namespace kit = detail::experts::kit;
  const std::string_view text{reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  static const std::array valid{
      kit::encode_request("m", {1, 2}, dtype::bf16, 2, 3),
      kit::encode_execute_request({.top_k = 2}, 1, std::array{0U, 3U}, dtype::bf16, 3)};
  std::vector<std::string> messages{std::string{text}};
  if (text.size() <= 8)
    for (auto each : valid) {
      for (std::size_t at = 0; at + 1 < text.size(); at += 2)
        each[static_cast<unsigned char>(text[at]) % each.size()] = text[at + 1];
      messages.push_back(std::move(each));
    }
  for (const auto& each : messages) {
    expect_whole(kit::decode_request(each), false);
    expect_whole(kit::decode_execute_request(each), true);
  }
  static_cast<void>(kit::decode_reply(text));
  static_cast<void>(kit::decode_execute_reply(text));
}

template <class Source>
void pop_all(Source& source) {
  for (auto next = source.pop(); next && *next;)
    next = source.pop();
}

void parse_stream(input bytes) {
  frame_decoder decoder;
  decoder.feed(bytes);
  pop_all(decoder);
}

void parse_ring(input bytes) {
  alignas(4096) static std::array<std::byte, shm::frame_pipe::shared_bytes> shared;
  shared = {};
  // The first bytes are the inviter's position, and the rest its ring.
  const auto position = std::min<std::size_t>(bytes.size(), 3);
  std::ranges::copy(bytes.first(position), shared.begin());
  std::ranges::copy(
      bytes.subspan(position).first(std::min(bytes.size() - position, shm::frame_pipe::ring_bytes)),
      shared.end() - 2 * shm::frame_pipe::ring_bytes);
  shm::frame_pipe pipe{shared.data(), shm::frame_pipe::end::dialer};
  pop_all(pipe);
}

} // namespace
} // namespace towpath

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace towpath;
  const auto bytes = std::as_bytes(std::span{data, size});
  parse_kv_frame(bytes);
  expect_same(kv::decode_directory_message(bytes), bytes);
  if (const auto message = kv::peers::decode_message(bytes);
      message && !std::ranges::equal(kv::peers::encode(*message), bytes))
    std::abort();
  expect_same(detail::relay::decode_request(bytes), bytes);
  expect_same(detail::relay::decode_reply(bytes), bytes);
  expect_same(detail::experts::decode_catalogue(bytes), bytes);
  static_cast<void>(detail::experts::decode_request(bytes));
  static_cast<void>(detail::experts::decode_reply(bytes));
  parse_grpc_message(bytes);
  parse_metadata(bytes);
  parse_stream(bytes);
  parse_ring(bytes);
  return 0;
}
