#include <towpath/experts/grpc/execute_client.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/experts/grpc/execute.hpp>

namespace towpath::detail::experts {
namespace {

// The worker computes one while the next arrives.
constexpr std::size_t max_in_flight = 2;

result<std::span<const std::byte>> sums_of(const result<std::string>& reply) {
  if (reply)
    return kit::decode_execute_reply(*reply);
  // gRPC gives a message that is too large the status of a full server, but waiting cannot help.
  if (const auto& failure = reply.error();
      failure.code == errc::overloaded && failure.message.find("larger than") != std::string::npos)
    return fail(errc::invalid_argument, "{}; lower max_tokens in its address", failure.message);
  return reply.error();
}

} // namespace

void execute_client::submit(call fresh) {
  std::unique_lock lock{mutex_};
  waiting_.push_back(std::make_shared<call>(std::move(fresh)));
  lock.unlock();
  send_waiting();
}

void execute_client::send_waiting() {
  std::unique_lock lock{mutex_};
  while (in_flight_ < max_in_flight && !waiting_.empty()) {
    const auto next = std::move(waiting_.front());
    waiting_.pop_front();
    ++in_flight_;
    lock.unlock();
    const bool needed = next->is_needed();
    if (needed)
      connection_->call(kit::execute_method, next->request, next->fields, next->deadline,
                        [weak = weak_from_this(), next](const result<std::string>& reply) {
                          if (const auto self = weak.lock())
                            self->on_reply(next, reply);
                        });
    else
      next->done(fail(errc::cancelled, "the call is no longer needed"));
    lock.lock();
    in_flight_ -= needed ? 0 : 1;
  }
}

void execute_client::on_reply(const std::shared_ptr<call>& sent, const result<std::string>& reply) {
  const auto sums = sums_of(reply);
  std::unique_lock lock{mutex_};
  // While another of these calls is at the worker, that one's end will make room for this one.
  if (--in_flight_ != 0 && !sums && sums.error().code == errc::overloaded)
    return waiting_.push_front(sent);
  lock.unlock();
  sent->done(sums);
  send_waiting();
}

} // namespace towpath::detail::experts
