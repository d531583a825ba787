#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/grpc/library.hpp>

namespace towpath::detail::experts::rpc {
namespace {

constexpr std::size_t max_detail_bytes = 512;

error failure_of(grpc_status_code code, std::string_view details) {
  const auto kind = code == GRPC_STATUS_UNAVAILABLE          ? errc::unreachable
                    : code == GRPC_STATUS_DEADLINE_EXCEEDED  ? errc::timeout
                    : code == GRPC_STATUS_RESOURCE_EXHAUSTED ? errc::overloaded
                                                             : errc::io;
  return fail(kind, "{} (gRPC status {})", printable(details.substr(0, max_detail_bytes)),
              static_cast<int>(code));
}

gpr_timespec time_until(time_point deadline) {
  const auto left = std::max<std::chrono::nanoseconds>(deadline - steady_clock::now(), {}).count();
  return {left / std::nano::den, static_cast<std::int32_t>(left % std::nano::den), GPR_TIMESPAN};
}

class open_client final : public client {
public:
  open_client(const library& api, grpc_channel* channel) : api_(api), channel_(channel) {}
  ~open_client() override { api_.channel_destroy(channel_); }

  void call(const char* method, std::string request, const metadata& fields, time_point deadline,
            message_handler done) override {
    const auto work = std::make_shared<batch>(api_);
    auto* call =
        api_.channel_create_call(channel_, nullptr, GRPC_PROPAGATE_DEFAULTS, api_.queue,
                                 work->keep(method), nullptr, time_until(deadline), nullptr);
    work->send_metadata(fields);
    work->send_message(std::move(request));
    work->add(GRPC_OP_SEND_CLOSE_FROM_CLIENT);
    work->add(GRPC_OP_RECV_INITIAL_METADATA).data.recv_initial_metadata = {&work->initial};
    work->receive_message();
    work->add(GRPC_OP_RECV_STATUS_ON_CLIENT).data.recv_status_on_client = {
        &work->trailing, &work->code, &work->details};
    work->start(call, [&api = api_, work, call, done = std::move(done)](bool) {
      auto reply = work->code == GRPC_STATUS_OK ? work->message()
                                                : failure_of(work->code, text_of(work->details));
      api.call_unref(call);
      done(std::move(reply));
    });
  }

private:
  const library& api_;
  grpc_channel* channel_;
};

} // namespace

result<std::unique_ptr<client>> client::over(unique_fd socket, const std::string& authority,
                                             std::size_t max_reply_bytes) {
  TOWPATH_TRY(api, library::load());
  auto listed = arguments_for(max_reply_bytes);
  listed.push_back({GRPC_ARG_STRING,
                    const_cast<char*>(GRPC_ARG_DEFAULT_AUTHORITY),
                    {.string = const_cast<char*>(authority.c_str())}});
  const grpc_channel_args arguments{listed.size(), listed.data()};
  return std::unique_ptr<client>{std::make_unique<open_client>(
      *api, api->channel_create_from_fd(authority.c_str(), socket.release(),
                                        api->client_credentials, &arguments))};
}

} // namespace towpath::detail::experts::rpc
