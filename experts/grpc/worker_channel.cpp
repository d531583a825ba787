#include <towpath/experts/grpc/worker_channel.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/thread.hpp>
#include <towpath/experts/grpc/messages.hpp>
#include <towpath/experts/host/engine.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/experts/trace_context.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

namespace towpath::detail::experts {
namespace {

// gRPC's servers take messages of up to 4 MiB unless they are told otherwise.
constexpr std::size_t max_call_bytes = 2 * mib;
constexpr std::size_t max_reply_bytes = 4 * mib;
constexpr std::size_t max_unanswered_bytes = 64 * mib;

/// Servers drop clients that ping often, so TCP has to notice a machine that has gone.
void keep_alive(int socket) {
  for (const auto& [level, option, value] : {std::tuple<int, int, int>{SOL_SOCKET, SO_KEEPALIVE, 1},
                                             {IPPROTO_TCP, TCP_KEEPIDLE, 2},
                                             {IPPROTO_TCP, TCP_KEEPINTVL, 1},
                                             {IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000}})
    ::setsockopt(socket, level, option, &value, sizeof value);
}

/// A reply of the second protocol has only the values, in the request's type.
result<kit::tensor> shaped(std::span<const std::byte> values, dtype type, std::size_t rows,
                           std::size_t hidden) {
  if (values.size() != rows * hidden * size_of(type))
    return fail(errc::protocol, "its reply has {} bytes, which do not fit {} [{}, {}]",
                values.size(), to_string(type), rows, hidden);
  return kit::tensor{type, {rows, hidden}, values};
}

} // namespace

/// The reply to one frame, which its calls fill in.
struct worker_channel::gathering {
  gathering(const forward_request& wanted, std::function<void(byte_buffer)> on_done)
      : type(row_type(wanted.type)), hidden(wanted.hidden), missing_rows(wanted.experts.size()),
        done(std::move(on_done)),
        payload(reply_header_bytes + missing_rows * hidden * size_of(type)) {}

  dtype type;
  std::size_t hidden;
  std::size_t missing_rows;
  std::function<void(byte_buffer)> done;
  byte_buffer payload;
  std::mutex mutex;

  /// Whether none of its calls has failed, and some are unanswered.
  bool is_open() {
    const std::lock_guard lock{mutex};
    return done != nullptr;
  }

  void add(std::size_t first, std::size_t count, const result<kit::tensor>& reply) {
    const std::lock_guard lock{mutex};
    if (!done)
      return;
    if (const auto copied = copy(first, count, reply); !copied)
      return std::exchange(done, nullptr)(encode_refusal(copied.error(), 0));
    if ((missing_rows -= count) != 0)
      return;
    seal_reply(payload, 0);
    std::exchange(done, nullptr)(std::move(payload));
  }

  status copy(std::size_t first, std::size_t count, const result<kit::tensor>& reply) {
    TOWPATH_CHECK(reply);
    const auto& rows = *reply;
    // Expert Kit's workers leave the middle axis out, and its controller has it.
    using shape = std::vector<std::uint64_t>;
    if (rows.shape != shape{count, hidden} && rows.shape != shape{count, 1, hidden})
      return fail(errc::protocol, "its reply does not have the shape [{}, 1, {}]", count, hidden);
    kit::convert(rows.values.data(), rows.type,
                 &payload[reply_header_bytes + first * hidden * size_of(type)], type,
                 count * hidden);
    return {};
  }
};

result<std::shared_ptr<worker_channel>> worker_channel::connect(worker_address address,
                                                                time_point deadline) {
  TOWPATH_TRY(socket, tcp_connect(address.place, deadline));
  keep_alive(socket.get());
  unique_fd second{::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)};
  if (!second)
    return fail_errno(errc::io, "cannot duplicate a socket");
  TOWPATH_TRY(client,
              rpc::client::over(std::move(socket), address.place.to_string(), max_reply_bytes));
  return std::make_shared<worker_channel>(std::move(address), std::move(client), std::move(second));
}

status worker_channel::compute(std::span<const std::byte> request,
                               std::function<void(byte_buffer)> done) {
  TOWPATH_TRY(wanted, decode_request(request));
  if (const auto bytes = unanswered_bytes_.load(); bytes > max_unanswered_bytes)
    return fail(errc::overloaded, "{} of requests are unanswered", format_size(bytes));
  const auto rows = wanted.experts.size();
  const auto gathered = std::make_shared<gathering>(wanted, std::move(done));
  const auto trace = trace_context::current();
  const rpc::metadata fields{{kit::traceparent_key, trace.parent},
                             {kit::tracestate_key, trace.state},
                             {kit::request_id_key, wanted.request_id}};
  auto most = max_call_bytes / (std::max(wanted.hidden, 512U) * sizeof(float));
  if (address_.execute)
    most = std::min<std::size_t>(most, address_.execute->max_tokens);
  for (std::size_t first = 0, end = 0; first < rows; first = end) {
    // Workers of the first protocol run all rows of a call through its first expert.
    while (end < std::min(rows, first + most) &&
           (address_.execute || wanted.experts[end] == wanted.experts[first]))
      ++end;
    call_for_rows(wanted, first, end - first, fields, gathered);
  }
  return {};
}

void worker_channel::call_for_rows(const forward_request& wanted, std::size_t first,
                                   std::size_t count, const rpc::metadata& fields,
                                   const std::shared_ptr<gathering>& gathered) {
  const auto type = address_.only_type.value_or(row_type(wanted.type));
  const auto row_bytes = wanted.hidden * size_of(type);
  const auto experts = std::span{wanted.experts}.subspan(first, count);
  auto message = address_.execute ? kit::encode_execute_request(*address_.execute, wanted.layer,
                                                                experts, type, wanted.hidden)
                                  : kit::encode_request(address_.model, {wanted.layer, experts[0]},
                                                        type, count, wanted.hidden);
  for (std::size_t row = 0; row < count; ++row)
    kit::convert(&wanted.x[wanted.tokens[first + row] * wanted.hidden * size_of(wanted.type)],
                 wanted.type, kit::tail_of(message, (count - row) * row_bytes), type,
                 wanted.hidden);
  const auto bytes = message.size();
  unanswered_bytes_ += bytes;
  const auto deadline = steady_clock::now() + std::chrono::milliseconds{wanted.timeout_ms};
  const auto done = [weak = weak_from_this(), gathered, first, count,
                     bytes](const result<kit::tensor>& rows) {
    gathered->add(first, count, rows);
    if (const auto self = weak.lock())
      self->on_answered(bytes, rows ? status{} : rows.error());
  };
  if (!executor_)
    return client_->call(kit::forward_method, std::move(message), fields, deadline,
                         [done](const result<std::string>& reply) {
                           done(reply ? kit::decode_reply(*reply) : reply.error());
                         });
  executor_->submit({std::move(message), fields, deadline,
                     [gathered] { return gathered->is_open(); },
                     [done, type, count, hidden = wanted.hidden](const auto& sums) {
                       done(sums ? shaped(*sums, type, count, hidden) : sums.error());
                     }});
}

void worker_channel::on_answered(std::size_t request_bytes, const status& outcome) {
  unanswered_bytes_ -= request_bytes;
  if (!outcome && outcome.error().code == errc::unreachable)
    ::shutdown(socket_.get(), SHUT_RDWR);
}

void worker_channel::start(std::shared_ptr<transport_events> events) {
  const std::lock_guard lock{mutex_};
  events_ = std::move(events);
}

void worker_channel::stop() {
  std::unique_lock lock{mutex_};
  const auto dropped = std::exchange(events_, nullptr);
  lock.unlock();
  ::shutdown(socket_.get(), SHUT_RDWR);
  finish_thread(watcher_);
}

result<channel_id> worker_channel::dial(const channel_ticket&) {
  const std::lock_guard lock{mutex_};
  events_->on_opened(only_channel);
  events_->on_frame(only_channel, {frame_kind::notice, 0, std::move(catalogue_)});
  watcher_ = start_thread("towpath-worker", [self = shared_from_this()] {
    pollfd closed{self->socket_.get(), POLLRDHUP};
    while (::poll(&closed, 1, -1) < 0 && errno == EINTR) {
    }
    const std::lock_guard last{self->mutex_};
    if (const auto events = std::exchange(self->events_, nullptr))
      events->on_closed(only_channel, fail(errc::peer_lost, "the connection was closed"));
  });
  return only_channel;
}

status worker_channel::send(channel_id, frame content) {
  // A withdrawn call is left to run: its answer is what shows that a late worker is back.
  if (content.kind != frame_kind::request)
    return {};
  return compute(content.payload, [weak = weak_from_this(), call = content.call](auto payload) {
    if (const auto self = weak.lock())
      self->deliver({frame_kind::reply, call, std::move(payload)});
  });
}

void worker_channel::deliver(frame content) {
  const std::lock_guard lock{mutex_};
  if (events_)
    events_->on_frame(only_channel, std::move(content));
}

} // namespace towpath::detail::experts
