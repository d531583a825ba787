#include <towpath/transports/shm/frame_pipe.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/large_buffer.hpp>

#include <algorithm>
#include <atomic>

namespace towpath::shm {

/// What one end publishes. Sleeping is a Dekker handshake, so every access is sequentially
/// consistent.
struct frame_pipe::shared_end {
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  alignas(128) std::atomic<std::uint32_t> asleep;
  std::atomic<std::uint32_t> wants_room;
};

namespace {

error broken_positions() {
  return fail(errc::protocol, "the peer has corrupted the frame ring");
}

} // namespace

frame_pipe::frame_pipe(std::byte* shared, end which) {
  const auto own = which == end::inviter ? 0 : 1;
  own_ = reinterpret_cast<shared_end*>(shared) + own;
  peer_ = reinterpret_cast<shared_end*>(shared) + (1 - own);
  auto* rings = shared + shared_bytes - 2 * ring_bytes;
  out_ = rings + own * ring_bytes;
  in_ = rings + (1 - own) * ring_bytes;
}

void frame_pipe::push(frame content) {
  backlog_ += sizeof(frame) + content.payload.size();
  outbox_.push_back(std::move(content));
}

status frame_pipe::flush() {
  if (outbox_.empty())
    return {};
  TOWPATH_CHECK(fill_ring());
  if (!outbox_.empty()) {
    // The peer may have made room just before it could see the flag.
    own_->wants_room = 1;
    TOWPATH_CHECK(fill_ring());
  }
  if (outbox_.empty() && own_->wants_room != 0)
    own_->wants_room = 0;
  return {};
}

status frame_pipe::fill_ring() {
  const auto peer_read = peer_->read.load();
  if (written_ - peer_read > ring_bytes)
    return broken_positions();
  const auto before = written_;
  const auto room = [&] { return ring_bytes - (written_ - peer_read); };
  while (!outbox_.empty() && room() >= sizeof(header)) {
    const auto& next = outbox_.front();
    if (!sent_) {
      const header head{static_cast<std::uint32_t>(next.payload.size()), next.kind, next.call};
      write_bytes(&head, sizeof head);
      sent_ = 0;
    }
    const auto size = std::min(room(), next.payload.size() - *sent_);
    write_bytes(next.payload.data() + *sent_, size);
    *sent_ += size;
    if (*sent_ == next.payload.size()) {
      backlog_ -= sizeof(frame) + next.payload.size();
      outbox_.pop_front();
      sent_.reset();
    }
  }
  if (written_ != before) {
    own_->written = written_;
    peer_has_work_ = true;
  }
  return {};
}

result<std::optional<frame>> frame_pipe::pop() {
  auto ready = peer_->written.load() - read_;
  if (ready > ring_bytes || (!arriving_ && ready != 0 && ready < sizeof(header)))
    return broken_positions();
  if (ready == 0)
    return std::optional<frame>{};
  if (!arriving_) {
    arriving_ = header{};
    read_bytes(&*arriving_, sizeof(header));
    ready -= sizeof(header);
    if (arriving_->size > max_frame_bytes || arriving_->kind < frame_kind::request ||
        arriving_->kind > frame_kind::notice)
      return fail(errc::protocol, "the peer sent a malformed frame");
    reserve_in_huge_pages(payload_, arriving_->size);
  }
  const auto have = payload_.size();
  const auto size = std::min<std::size_t>(ready, arriving_->size - have);
  payload_.resize(have + size);
  read_bytes(payload_.data() + have, size);
  own_->read = read_;
  peer_has_work_ = peer_has_work_ || peer_->wants_room != 0;
  if (payload_.size() < arriving_->size)
    return std::optional<frame>{};
  const auto head = *std::exchange(arriving_, std::nullopt);
  return frame{head.kind, head.call, std::exchange(payload_, {})};
}

bool frame_pipe::can_flush() const {
  const auto used = written_ - peer_->read;
  return !outbox_.empty() && (used > ring_bytes || ring_bytes - used >= sizeof(header));
}

bool frame_pipe::can_pop() const {
  return peer_->written != read_;
}

void frame_pipe::set_asleep(bool asleep) {
  own_->asleep = asleep ? 1 : 0;
}

bool frame_pipe::take_wake_request() {
  return std::exchange(peer_has_work_, false) && peer_->asleep != 0 &&
         peer_->asleep.exchange(0) != 0;
}

void frame_pipe::write_bytes(const void* from, std::size_t size) {
  const auto* bytes = static_cast<const std::byte*>(from);
  const auto first = std::min(size, ring_bytes - written_ % ring_bytes);
  std::copy_n(bytes, first, out_ + written_ % ring_bytes);
  std::copy_n(bytes + first, size - first, out_);
  written_ += size;
}

void frame_pipe::read_bytes(void* to, std::size_t size) {
  auto* bytes = static_cast<std::byte*>(to);
  const auto first = std::min(size, ring_bytes - read_ % ring_bytes);
  std::copy_n(in_ + read_ % ring_bytes, first, bytes);
  std::copy_n(in_, size - first, bytes + first);
  read_ += size;
}

} // namespace towpath::shm
