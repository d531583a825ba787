#pragma once

#include <towpath/experts/protocol.hpp>
#include <towpath/transports/transport.hpp>

#include <atomic>
#include <mutex>

namespace towpath::detail::experts {

/// One connection to one host, with what has been measured on it. Thread-safe.
class host_link final : public std::enable_shared_from_this<host_link> {
public:
  /// Gets the reply's payload, or why none will come. It runs on any thread, and must not block.
  using reply_handler = std::function<void(result<byte_buffer>)>;

  host_link(std::string address, std::function<time_point()> clock)
      : address_(std::move(address)), clock_(std::move(clock)) {}

  /// The channel opens, and a first catalogue comes, before anything is sent.
  void on_opened(std::shared_ptr<transport> path, channel_id channel);
  void on_catalogue(std::shared_ptr<const catalogue> offer);

  void on_reply(frame content);

  /// Fails the link and all its requests.
  void close(const error& reason);

  const std::string& address() const { return address_; }

  /// Null until the first has come. An error once the link has failed.
  result<std::shared_ptr<const catalogue>> offer() const;

  /// Returns the request's number. After a failure, `done` is not called.
  result<std::uint64_t> send(byte_buffer payload, std::uint64_t cost, reply_handler done);

  /// The request still counts as load until the host has answered it.
  void withdraw(std::uint64_t number);

  /// The cost of our own requests, and of what the host lately said that it had from others.
  std::uint64_t load(time_point now) const;

  /// Zero until something has been measured.
  duration usual_time_for(std::uint64_t cost) const { return duration{time_per_cost_ * cost}; }

  /// It counts as late until its next reply.
  void mark_late(std::uint64_t number, time_point now);
  time_point late_since() const { return late_since_; }

  std::uint64_t answered() const { return answered_; }

private:
  struct awaited {
    std::uint64_t cost;
    time_point sent;
    reply_handler done;
  };

  std::string address_;
  std::function<time_point()> clock_;
  std::shared_ptr<transport> path_;
  channel_id channel_{};

  mutable std::mutex mutex_;
  result<std::shared_ptr<const catalogue>> offer_{std::shared_ptr<const catalogue>{}};
  std::map<std::uint64_t, awaited> awaited_;
  std::uint64_t last_number_ = 0;

  std::atomic<std::uint64_t> own_load_{0};
  std::atomic<std::uint64_t> others_load_{0};
  std::atomic<time_point> heard_at_{};
  std::atomic<std::uint64_t> time_per_cost_{0};
  std::atomic<time_point> late_since_{never};
  std::atomic<std::uint64_t> answered_{0};
};

} // namespace towpath::detail::experts
