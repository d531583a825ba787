#pragma once

#include <towpath/transports/transport.hpp>

namespace towpath {

/// A transport that leaves everything to another, under a name of its own. Derive from it, and
/// override what yours does differently.
class forwarding_transport : public transport {
public:
  forwarding_transport(std::string name, std::shared_ptr<transport> inner)
      : name_(std::move(name)), inner_(std::move(inner)) {}

  void start(std::shared_ptr<transport_events> events) override {
    inner_->start(std::move(events));
  }
  void stop() override { inner_->stop(); }

  result<invitation> invite() override {
    auto made = inner_->invite();
    if (made)
      made->ticket.transport = name_;
    return made;
  }

  result<channel_id> dial(const channel_ticket& ticket) override { return inner_->dial(ticket); }
  void close(channel_id channel, const error& reason) override { inner_->close(channel, reason); }

  status send(channel_id channel, frame content) override {
    return inner_->send(channel, std::move(content));
  }

  result<transfer_report> transfer(channel_id channel, const transfer_request& request,
                                   const std::function<bool()>& stopped) override {
    return inner_->transfer(channel, request, stopped);
  }

  result<exposure> expose(channel_id channel, const tensor_view& tensor) override {
    return inner_->expose(channel, tensor);
  }

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    return request.source.key.empty() ? inner_->pull(channel, request, stopped)
                                      : pull_from_gpu(channel, request, stopped);
  }

  status pull_to_gpu(channel_id channel, const pull_request& request,
                     const std::function<bool()>& stopped) override {
    return request.source.key.empty() ? inner_->pull_to_gpu(channel, request, stopped)
                                      : pull_from_gpu(channel, request, stopped);
  }

  // `is_asynchronous` is not forwarded, since these two would then go past a subclass's `transfer`
  // and `pull`. A subclass that wants them returns `inner().is_asynchronous()`.

  void start_transfer(channel_id channel, const transfer_request& request,
                      const std::function<bool()>& stopped,
                      const transfer_callback& done) override {
    inner_->start_transfer(channel, request, stopped, done);
  }

  void start_pull(channel_id channel, const pull_request& request,
                  const std::function<bool()>& stopped, const transfer_callback& done) override {
    inner_->start_pull(channel, request, stopped, done);
  }

  result<mapped_tensor> map(channel_id channel, const remote_tensor& tensor) override {
    return inner_->map(channel, tensor);
  }

  bool maps_arenas() const override { return inner_->maps_arenas(); }
  void poll_briefly(const std::function<bool()>& done) override { inner_->poll_briefly(done); }

protected:
  /// Of a tensor that was exposed with a key, into one on any device.
  virtual status pull_from_gpu(channel_id channel, const pull_request& request,
                               const std::function<bool()>& stopped) {
    return gpu::holds(request.destination) ? inner_->pull_to_gpu(channel, request, stopped)
                                           : inner_->pull(channel, request, stopped);
  }

  transport& inner() const { return *inner_; }

private:
  std::string name_;
  std::shared_ptr<transport> inner_;
};

} // namespace towpath
