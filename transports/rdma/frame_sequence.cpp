#include <towpath/transports/rdma/frame_sequence.hpp>

#include <algorithm>

namespace towpath::rdma {

frame_sequence::filled frame_sequence::fill(std::byte* slot) {
  if (!again_.empty()) {
    const auto resent = std::move(again_.front());
    again_.pop_front();
    std::copy_n(resent.bytes.data(), resent.bytes.size(), slot);
    return {resent.number, static_cast<std::uint32_t>(resent.bytes.size())};
  }
  std::size_t size = 0;
  for (auto next = outbox_.next(); !next.empty() && size < packet::max_bytes;
       next = outbox_.next()) {
    const auto count = std::min(next.size(), packet::max_bytes - size);
    std::memcpy(slot + size, next.data(), count);
    outbox_.advance(count);
    size += count;
  }
  return {sent_++, static_cast<std::uint32_t>(size)};
}

void frame_sequence::send_again(std::vector<packet> unconfirmed) {
  again_.insert(again_.begin(), std::move_iterator{unconfirmed.begin()},
                std::move_iterator{unconfirmed.end()});
}

void frame_sequence::receive(std::optional<std::uint32_t> number,
                             std::span<const std::byte> bytes) {
  if (!number)
    return inbox_.feed(bytes);
  // The numbers wrap around.
  const auto ahead = static_cast<std::int32_t>(*number - received_);
  if (ahead > 0)
    early_.try_emplace(*number, bytes.begin(), bytes.end());
  if (ahead != 0)
    return;
  inbox_.feed(bytes);
  while (const auto next = early_.extract(++received_))
    inbox_.feed(next.mapped());
}

} // namespace towpath::rdma
