#include <towpath/transports/mover_reads.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/transfer_errors.hpp>

#include <algorithm>

namespace towpath {
namespace {

// A stop is a flag that wakes nobody.
constexpr auto stop_check_interval = std::chrono::milliseconds{2};

} // namespace

mover_reads::mover_reads(mapping memory, std::unique_ptr<byte_mover> mover,
                         byte_counter quarantined)
    : memory_(std::move(memory)), mover_(std::move(mover)), quarantined_(std::move(quarantined)) {
  for (std::size_t index = 0; index < buffers; ++index)
    free_.push_back(memory_.data() + index * buffer_bytes);
}

void mover_reads::close() {
  std::unique_lock lock{mutex_};
  closed_ = true;
  lock.unlock();
  threads_ = nullptr;
  mover_ = nullptr;
}

void mover_reads::add_peer(const std::string& peer) {
  const std::lock_guard lock{mutex_};
  ++peers_[peer].users;
}

void mover_reads::remove_peer(const std::string& peer) {
  const std::lock_guard lock{mutex_};
  const auto entry = peers_.find(peer);
  --entry->second.users;
  drop_if_unused(entry);
}

status mover_reads::read(const std::string& peer, std::uint64_t address, std::uint64_t size,
                         const std::function<void(std::uint64_t, std::span<const std::byte>)>& use,
                         const stop_check& stopped) {
  std::unique_lock lock{mutex_};
  const auto entry = peers_.try_emplace(peer).first;
  ++entry->second.users;
  const auto wait_until = [&](const auto& ready) -> status {
    while (!closed_ && !(stopped && stopped()))
      if (changed_.wait_for(lock, stop_check_interval, ready))
        return {};
    return transfer_stopped();
  };
  std::shared_ptr<piece> next;
  const auto read_pieces = [&]() -> status {
    for (std::uint64_t done = 0; done < size;) {
      if (!next) {
        TOWPATH_CHECK(wait_until([&] { return can_start(entry->second); }));
        next = start(entry, address + done, size - done);
      }
      TOWPATH_CHECK(wait_until([&] { return next->outcome.has_value(); }));
      TOWPATH_CHECK(*next->outcome);
      const auto arrived = std::exchange(next, nullptr);
      const auto offset = std::exchange(done, done + arrived->bytes.size());
      // The next piece travels while this one is used. Waiting for its buffer here could deadlock.
      if (done < size && can_start(entry->second))
        next = start(entry, address + done, size - done);
      lock.unlock();
      use(offset, arrived->bytes);
      lock.lock();
      release(*arrived);
    }
    return {};
  };
  auto outcome = read_pieces();
  if (next && next->outcome) {
    release(*next);
  } else if (next) {
    next->abandoned = true;
    *quarantined_ += buffer_bytes;
  }
  --entry->second.users;
  drop_if_unused(entry);
  return outcome;
}

bool mover_reads::can_start(const peer_state& peer) const {
  const auto kept = peer.buffers == 0 ? 0 : first_buffers;
  return !closed_ && free_.size() > kept && !peer.dropping && peer.buffers < max_buffers_per_peer;
}

std::shared_ptr<mover_reads::piece> mover_reads::start(peer_entry peer, std::uint64_t address,
                                                       std::uint64_t size) {
  auto started = std::make_shared<piece>(
      piece{peer, {free_.back(), std::min<std::uint64_t>(size, buffer_bytes)}});
  free_.pop_back();
  ++peer->second.buffers;
  threads_->post([this, started, address] {
    auto outcome = mover_->read(started->peer->first, address, started->bytes);
    std::unique_lock lock{mutex_};
    started->outcome = std::move(outcome);
    if (started->abandoned) {
      *quarantined_ -= buffer_bytes;
      release(*started);
    }
    lock.unlock();
    changed_.notify_all();
  });
  return started;
}

void mover_reads::release(piece& used) {
  free_.push_back(used.bytes.data());
  --used.peer->second.buffers;
  drop_if_unused(used.peer);
  changed_.notify_all();
}

void mover_reads::drop_if_unused(peer_entry peer) {
  auto& state = peer->second;
  if (closed_ || state.users != 0 || state.buffers != 0 || std::exchange(state.dropping, true))
    return;
  threads_->post([this, peer] {
    mover_->drop(peer->first);
    const std::lock_guard lock{mutex_};
    peer->second.dropping = false;
    if (peer->second.users == 0)
      peers_.erase(peer);
    changed_.notify_all();
  });
}

} // namespace towpath
