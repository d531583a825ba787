#include <towpath/transports/nccl/gpu_pair.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::nccl {

result<std::unique_ptr<gpu_pair>> gpu_pair::start(gpu::port& way, std::span<const std::byte> id,
                                                  int rank) {
  auto made = std::make_unique<gpu_pair>();
  TOWPATH_TRY(mine, way.take_lane());
  made->lane_ = mine;
  TOWPATH_TRY(buffer, mine->scratch.of_size(buffer_bytes));
  made->buffer_ = buffer;
  TOWPATH_TRY(peer, way.hardware().connect(id, rank));
  made->peer_ = std::move(peer);
  return made;
}

gpu_pair::~gpu_pair() {
  peer_ = nullptr;
  if (lane_)
    static_cast<void>(lane_->finish());
}

status gpu_pair::wait_until_ready(const gpu::stop_check& give_up) {
  return gpu::poll([this] { return peer_->ready(); }, give_up);
}

status gpu_pair::send(std::size_t size, const gpu::stop_check& give_up) {
  TOWPATH_CHECK(peer_->send(*lane_->queue, buffer_, size));
  return finish(give_up);
}

status gpu_pair::receive(std::size_t size, const gpu::stop_check& give_up) {
  TOWPATH_CHECK(peer_->receive(*lane_->queue, buffer_, size));
  return finish(give_up);
}

status gpu_pair::finish(const gpu::stop_check& give_up) {
  // Until then the call may not be on the stream, and an event would pass it.
  TOWPATH_CHECK(wait_until_ready(give_up));
  TOWPATH_TRY(moved, lane_->queue->record());
  return gpu::poll(
      [&]() -> result<bool> {
        auto reached = moved->reached();
        // Asked second, since a broken communicator lets its stream go on.
        TOWPATH_CHECK(peer_->ready());
        return reached;
      },
      give_up);
}

} // namespace towpath::nccl
