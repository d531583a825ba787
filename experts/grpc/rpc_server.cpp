#include <towpath/core/fail.hpp>
#include <towpath/experts/grpc/library.hpp>

#include <future>
#include <mutex>

namespace towpath::detail::experts::rpc {
namespace {

constexpr auto longest_shutdown = std::chrono::milliseconds{500};

// A connection that answers no ping is dropped, and so is one that never spoke.
constexpr std::size_t ping_interval_ms = 10'000;
constexpr std::size_t ping_timeout_ms = 20'000;

grpc_status_code code_of(errc code) {
  switch (code) {
  case errc::invalid_argument:
  case errc::protocol:
    return GRPC_STATUS_INVALID_ARGUMENT;
  case errc::not_found:
    return GRPC_STATUS_NOT_FOUND;
  case errc::not_implemented:
    return GRPC_STATUS_UNIMPLEMENTED;
  case errc::timeout:
    return GRPC_STATUS_DEADLINE_EXCEEDED;
  case errc::overloaded:
  case errc::out_of_memory:
    return GRPC_STATUS_RESOURCE_EXHAUSTED;
  case errc::unreachable:
    return GRPC_STATUS_UNAVAILABLE;
  default:
    return GRPC_STATUS_INTERNAL;
  }
}

class open_call final : public served_call, public std::enable_shared_from_this<open_call> {
public:
  explicit open_call(const library& api) : api_(api) {}

  ~open_call() override {
    api_.slice_unref(details_.method);
    api_.slice_unref(details_.host);
    api_.metadata_array_destroy(&received_);
    if (call_ != nullptr)
      api_.call_unref(call_);
  }

  void await(grpc_server* from, std::function<void(std::shared_ptr<served_call>)> on_call) {
    auto* tag = tag_for([self = shared_from_this(), on_call = std::move(on_call)](bool arrived) {
      if (arrived)
        self->read_headers();
      on_call(arrived ? self : nullptr);
    });
    api_.server_request_call(from, &call_, &details_, &received_, api_.queue, api_.queue, tag);
  }

  void watch(std::function<void()> on_end) override {
    const auto work = std::make_shared<batch>(api_);
    work->add(GRPC_OP_RECV_CLOSE_ON_SERVER).data.recv_close_on_server = {&work->cancelled};
    work->start(call_,
                [self = shared_from_this(), work, on_end = std::move(on_end)](bool) { on_end(); });
  }

  void receive(message_handler done) override {
    const auto work = std::make_shared<batch>(api_);
    work->receive_message();
    work->start(call_, [self = shared_from_this(), work, done = std::move(done)](bool) {
      done(work->message());
    });
  }

  void finish(result<std::string> reply, const metadata& reply_fields) override {
    const auto work = std::make_shared<batch>(api_);
    work->send_metadata(reply_fields);
    if (reply)
      work->send_message(std::move(*reply));
    else
      work->details =
          api_.slice_from_copied_buffer(reply.error().message.data(), reply.error().message.size());
    work->add(GRPC_OP_SEND_STATUS_FROM_SERVER).data.send_status_from_server = {
        0, nullptr, reply ? GRPC_STATUS_OK : code_of(reply.error().code),
        reply ? nullptr : &work->details};
    work->start(call_, [self = shared_from_this(), work](bool) {});
  }

  void cancel(const error& reason) override {
    api_.call_cancel_with_status(call_, code_of(reason.code), reason.message.c_str(), nullptr);
  }

private:
  void read_headers() {
    method = text_of(details_.method);
    for (const auto& each : std::span{received_.metadata, received_.count}) {
      const auto [field, fresh] = fields.try_emplace(std::string{text_of(each.key)});
      field->second.append(fresh ? "" : ",").append(text_of(each.value));
    }
  }

  const library& api_;
  grpc_call* call_ = nullptr;
  grpc_call_details details_{};
  grpc_metadata_array received_{};
};

/// Keeps one request for a call outstanding, until it is stopped.
class acceptor : public std::enable_shared_from_this<acceptor> {
public:
  acceptor(const library& api, grpc_server* from, server::call_handler on_call)
      : api_(api), from_(from), on_call_(std::move(on_call)) {}

  void await_next() {
    const std::lock_guard lock{mutex_};
    if (from_ == nullptr)
      return;
    std::make_shared<open_call>(api_)->await(
        from_, [self = shared_from_this()](std::shared_ptr<served_call> call) {
          if (call)
            self->on_call_(std::move(call));
          self->await_next();
        });
  }

  void stop() {
    const std::lock_guard lock{mutex_};
    from_ = nullptr;
  }

private:
  const library& api_;
  std::mutex mutex_;
  grpc_server* from_;
  server::call_handler on_call_;
};

class open_server final : public server {
public:
  open_server(const library& api, const grpc_channel_args& arguments, call_handler on_call)
      : api_(api), server_(api.server_create(&arguments, nullptr)),
        acceptor_(std::make_shared<acceptor>(api, server_, std::move(on_call))) {
    api_.server_register_completion_queue(server_, api_.queue, nullptr);
    api_.server_start(server_);
    acceptor_->await_next();
  }

  ~open_server() override {
    acceptor_->stop();
    const auto ended = std::make_shared<std::promise<void>>();
    const auto end = ended->get_future();
    api_.server_shutdown_and_notify(server_, api_.queue,
                                    tag_for([ended](bool) { ended->set_value(); }));
    if (end.wait_for(longest_shutdown) != std::future_status::ready)
      api_.server_cancel_all_calls(server_);
    end.wait();
    api_.server_destroy(server_);
  }

  void adopt(unique_fd socket) override {
    api_.server_add_channel_from_fd(server_, socket.release(), api_.server_credentials);
  }

private:
  const library& api_;
  grpc_server* server_;
  std::shared_ptr<acceptor> acceptor_;
};

} // namespace

result<std::unique_ptr<server>> server::start(const limits& most, call_handler on_call) {
  TOWPATH_TRY(api, library::load());
  const std::shared_ptr<grpc_resource_quota> quota{api->resource_quota_create("towpath"),
                                                   api->resource_quota_unref};
  api->resource_quota_resize(quota.get(), most.buffered_bytes);
  auto listed = arguments_for(most.request_bytes);
  listed.insert(listed.end(),
                {{GRPC_ARG_POINTER,
                  const_cast<char*>(GRPC_ARG_RESOURCE_QUOTA),
                  {.pointer = {quota.get(), api->resource_quota_arg_vtable()}}},
                 number_argument(GRPC_ARG_MAX_CONCURRENT_STREAMS, most.calls_per_connection),
                 number_argument(GRPC_ARG_KEEPALIVE_TIME_MS, ping_interval_ms),
                 number_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, ping_timeout_ms),
                 number_argument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
                 number_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0)});
  return std::unique_ptr<server>{std::make_unique<open_server>(
      *api, grpc_channel_args{listed.size(), listed.data()}, std::move(on_call))};
}

} // namespace towpath::detail::experts::rpc
