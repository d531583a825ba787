#include <towpath/transports/cuda/notices.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/version.hpp>

namespace towpath::cuda {
namespace {

constexpr std::uint16_t protocol_version = 1;
constexpr std::uint64_t own_call = UINT64_MAX;

} // namespace

void tell(transport& channels, channel_id channel, notice content) {
  static_cast<void>(guarded([&] {
    wire_writer write;
    write(protocol_version, content.wanted, content.loan);
    return channels.send(channel, {frame_kind::notice, own_call, write.take()});
  }));
}

bool is_notice(const frame& received) {
  return received.kind == frame_kind::notice && received.call == own_call;
}

result<notice> decode_notice(const frame& received) {
  wire_reader read{received.payload};
  TOWPATH_CHECK(read_version("cuda", read, protocol_version));
  notice content;
  read(content.wanted, content.loan);
  if (!read.complete() || content.wanted < verb::hello || content.wanted > verb::returned)
    return fail(errc::protocol, "a cuda frame is malformed");
  return content;
}

} // namespace towpath::cuda
