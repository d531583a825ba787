#pragma once

#include <towpath/experts/grpc/execute_client.hpp>
#include <towpath/experts/grpc/frames_only.hpp>
#include <towpath/experts/grpc/rpc.hpp>
#include <towpath/experts/grpc/worker_address.hpp>
#include <towpath/experts/protocol.hpp>

#include <atomic>
#include <mutex>
#include <thread>

namespace towpath::detail::experts {

/// One connection to a gRPC worker, which a router's link takes for a host.
class worker_channel final : public frames_only_transport,
                             public std::enable_shared_from_this<worker_channel> {
public:
  /// `address` names the model.
  static result<std::shared_ptr<worker_channel>> connect(worker_address address,
                                                         time_point deadline);

  worker_channel(worker_address address, std::unique_ptr<rpc::client> client, unique_fd socket)
      : address_(std::move(address)), client_(std::move(client)),
        executor_(address_.execute ? std::make_shared<execute_client>(client_) : nullptr),
        socket_(std::move(socket)) {}

  ~worker_channel() override { stop(); }

  /// Gives `done` the payload of the reply to a request's, once, on gRPC's thread.
  status compute(std::span<const std::byte> request, std::function<void(byte_buffer)> done);

  /// What `dial` will announce.
  void offer(const catalogue& experts) { catalogue_ = encode(experts); }

  void start(std::shared_ptr<transport_events> events) override;
  void stop() override;
  result<channel_id> dial(const channel_ticket& ticket) override;
  status send(channel_id channel, frame content) override;

private:
  struct gathering;

  void call_for_rows(const forward_request& wanted, std::size_t first, std::size_t count,
                     const rpc::metadata& fields, const std::shared_ptr<gathering>& gathered);
  void on_answered(std::size_t request_bytes, const status& outcome);
  void deliver(frame content);

  worker_address address_;
  std::shared_ptr<rpc::client> client_;
  /// Only for the second protocol.
  std::shared_ptr<execute_client> executor_;
  /// A second descriptor of the client's, to see it close, and to end it.
  unique_fd socket_;
  byte_buffer catalogue_;
  std::atomic<std::size_t> unanswered_bytes_{0};
  std::thread watcher_;

  /// Held during each event.
  std::mutex mutex_;
  std::shared_ptr<transport_events> events_;
};

} // namespace towpath::detail::experts
