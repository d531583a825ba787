#include <towpath/transports/frame_stream.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <algorithm>

namespace towpath {
namespace {

constexpr std::size_t unsent_request_limit = 32 * mib;

struct header {
  std::uint32_t size;
  frame_kind kind;
  std::uint64_t call;
  /// Of the payload, seeded with the fields above.
  std::uint64_t checksum;

  std::uint64_t expected(std::span<const std::byte> payload) const {
    return checksum_of(
        payload, checksum_of(std::as_bytes(std::span{this, 1}).first(offsetof(header, checksum))));
  }
};

} // namespace

status check_sendable(const frame& content, std::size_t backlog) {
  if (content.payload.size() > max_frame_bytes)
    return fail(errc::invalid_argument, "a frame of {} is over the limit of {}",
                format_size(content.payload.size()), format_size(max_frame_bytes));
  if (content.kind == frame_kind::request && backlog > unsent_request_limit)
    return fail(errc::overloaded, "the peer has not read the last {} of requests",
                format_size(backlog));
  return {};
}

status frame_encoder::push(const frame& content) {
  TOWPATH_CHECK(check_sendable(content, backlog_));
  header head{static_cast<std::uint32_t>(content.payload.size()), content.kind, content.call, 0};
  head.checksum = head.expected(content.payload);
  auto& bytes = queue_.emplace_back(sizeof head + content.payload.size());
  std::memcpy(bytes.data(), &head, sizeof head);
  std::copy_n(content.payload.data(), content.payload.size(), bytes.data() + sizeof head);
  backlog_ += bytes.size();
  return {};
}

std::span<const std::byte> frame_encoder::next() const {
  return queue_.empty() ? std::span<const std::byte>{} : std::span{queue_.front()}.subspan(sent_);
}

void frame_encoder::advance(std::size_t sent) {
  backlog_ -= sent;
  sent_ += sent;
  if (sent_ == queue_.front().size()) {
    queue_.pop_front();
    sent_ = 0;
  }
}

void frame_decoder::feed(std::span<const std::byte> bytes) {
  buffer_.erase(buffer_.begin(),
                buffer_.begin() + static_cast<std::ptrdiff_t>(std::exchange(used_, 0)));
  if (buffer_.empty() && buffer_.capacity() > mib)
    buffer_.shrink_to_fit();
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
}

result<std::optional<frame>> frame_decoder::pop() {
  const auto rest = std::span{buffer_}.subspan(used_);
  header head{};
  if (rest.size() < sizeof head)
    return std::optional<frame>{};
  std::memcpy(&head, rest.data(), sizeof head);
  if (head.size > max_frame_bytes || head.kind < frame_kind::request ||
      head.kind > frame_kind::notice)
    return fail(errc::protocol, "the peer sent a malformed frame");
  if (rest.size() < sizeof head + head.size)
    return std::optional<frame>{};
  const auto payload = rest.subspan(sizeof head, head.size);
  if (head.checksum != head.expected(payload))
    return fail(errc::io, "a frame failed its checksum");
  used_ += sizeof head + head.size;
  return frame{head.kind, head.call, {payload.begin(), payload.end()}};
}

} // namespace towpath
