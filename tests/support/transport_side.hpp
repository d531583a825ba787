#pragma once

#include <support/checks.hpp>

#include <towpath/transports/transport.hpp>

#include <algorithm>
#include <map>
#include <mutex>

namespace towpath::test {

/// A transport, and all that has happened to it.
class transport_side {
public:
  explicit transport_side(std::shared_ptr<transport> made) : path(std::move(made)) {
    path->start(log_);
  }
  transport_side(const transport_side&) = delete;
  transport_side& operator=(const transport_side&) = delete;
  ~transport_side() { path->stop(); }

  bool has_opened(channel_id channel) const {
    return eventually(
        [&] { return log_->read([&] { return std::ranges::count(log_->opened, channel) == 1; }); });
  }

  status await_close(channel_id channel) const {
    if (!eventually([&] { return has_closed(channel); }))
      return {};
    return log_->read([&] { return log_->closed.at(channel); });
  }

  bool has_closed(channel_id channel) const {
    return log_->read([&] { return log_->closed.contains(channel); });
  }

  std::vector<frame> await_frames(std::size_t count) const {
    eventually([&] { return log_->read([&] { return log_->frames.size() >= count; }); });
    return log_->read([this] { return log_->frames; });
  }

  /// Until the lock is dropped, the thread that delivers the next event hangs.
  std::unique_lock<std::mutex> block_events() const { return std::unique_lock{log_->mutex}; }

  std::shared_ptr<transport> path;

private:
  struct recorder final : transport_events {
    template <class Action>
    auto read(Action action) -> decltype(action()) {
      const std::lock_guard lock{mutex};
      return action();
    }

    void on_opened(channel_id channel) override {
      read([&] { opened.push_back(channel); });
    }
    void on_frame(channel_id, frame content) override {
      read([&] { frames.push_back(std::move(content)); });
    }
    void on_closed(channel_id channel, const error& reason) override {
      read([&] { closed.emplace(channel, reason); });
    }

    std::mutex mutex;
    std::vector<channel_id> opened;
    std::vector<frame> frames;
    std::map<channel_id, error> closed;
  };

  std::shared_ptr<recorder> log_ = std::make_shared<recorder>();
};

} // namespace towpath::test
