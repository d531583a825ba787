#include <towpath/transports/shm/channel_opener.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/net/acceptor.hpp>
#include <towpath/transports/shm/handshake.hpp>

#include <filesystem>

namespace towpath::shm {
namespace {

constexpr auto dial_timeout = std::chrono::seconds{10};

task<result<packet>> next_packet(int socket, const waiter& waits) {
  for (;;) {
    TOWPATH_CO_TRY(received, receive_packet(socket));
    if (received)
      co_return std::move(*received);
    TOWPATH_CO_CHECK(co_await waits.until_ready(socket, false));
  }
}

result<std::shared_ptr<link>> link_from(unique_fd socket, result<packet> answer, bool borrows) {
  TOWPATH_CHECK(answer);
  TOWPATH_TRY(accepted, read_answer(std::move(*answer), borrows));
  return std::make_shared<link>(std::move(socket), std::move(accepted.rings),
                                frame_pipe::end::dialer, std::move(accepted.remote),
                                std::move(accepted.remote_file));
}

} // namespace

status channel_opener::listen() {
  if (!config_.listen)
    return {};
  std::error_code ignored;
  const auto address = config_.socket_path.empty()
                           ? "@towpath-" + random_token(16)
                           : std::filesystem::absolute(config_.socket_path, ignored).string();
  TOWPATH_TRY(listener, listen_at(address, config_.socket_mode));
  address_ = address;
  accept_connections(loop_, std::move(listener),
                     std::bind_front(&channel_opener::answer_dialer, this), address);
  return {};
}

void channel_opener::shut() {
  const std::lock_guard lock{mutex_};
  if (!address_.empty() && address_[0] != '@')
    ::unlink(address_.c_str());
  address_.clear();
  dialing_.clear();
  outcomes_.clear();
  config_.exported = nullptr;
}

result<invitation> channel_opener::invite() {
  const std::lock_guard lock{mutex_};
  if (address_.empty())
    return fail(errc::invalid_argument, "this transport does not listen");
  const channel_id channel{++last_channel_};
  TOWPATH_TRY(secret, tickets_.issue(channel, steady_clock::now()));
  loop_.events().interrupt();
  return invitation{channel, {"shm", address_, secret}};
}

result<channel_id> channel_opener::dial(const channel_ticket& ticket) {
  TOWPATH_TRY(socket, connect_to(ticket.address));
  TOWPATH_CHECK(send_hello(socket.get(), ticket.secret));
  std::unique_lock lock{mutex_};
  const channel_id channel{++last_channel_};
  dialing_.emplace(channel, socket.get());
  lock.unlock();
  loop_.spawn(await_answer(channel, std::move(socket)));
  return channel;
}

void channel_opener::cancel(channel_id channel, const error& reason) {
  const std::lock_guard lock{mutex_};
  const auto dialed = dialing_.extract(channel);
  if (dialed)
    ::shutdown(dialed.mapped(), SHUT_RDWR);
  if (dialed || tickets_.revoke(channel))
    outcomes_.push_back({channel, reason});
}

void channel_opener::release(channel_id channel) {
  const std::lock_guard lock{mutex_};
  tickets_.release(channel);
}

std::pair<std::vector<channel_opener::outcome>, time_point>
channel_opener::take_outcomes(time_point now) {
  const std::lock_guard lock{mutex_};
  for (const auto channel : tickets_.take_expired(now))
    outcomes_.push_back({channel, ticket_table::expiry_error()});
  return {std::exchange(outcomes_, {}), tickets_.next_expiry()};
}

task<status> channel_opener::answer_dialer(unique_fd socket, const waiter& waits) {
  TOWPATH_CO_TRY(hello, co_await next_packet(socket.get(), waits));
  const auto opened = open_for(socket, hello);
  if (!opened)
    send_refusal(socket.get(), opened.error());
  co_return opened;
}

/// Takes `socket` only if it succeeds.
status channel_opener::open_for(unique_fd& socket, const packet& hello) {
  TOWPATH_TRY(secret, read_hello(hello));
  const std::lock_guard lock{mutex_};
  if (address_.empty())
    return fail(errc::peer_lost, "the transport has stopped");
  TOWPATH_TRY(channel, tickets_.redeem(secret));
  auto rings =
      shared_file::create("towpath-rings", frame_pipe::shared_bytes, shared_file::mode::resident);
  auto sent = rings ? send_acceptance(socket.get(), *rings, config_.exported.get()) : rings.error();
  if (sent) {
    outcomes_.push_back({channel, std::make_shared<link>(std::move(socket), std::move(*rings),
                                                         frame_pipe::end::inviter, nullptr)});
  } else {
    log(log_level::warning, "cannot open a shared-memory channel: {}", sent.error().message);
    tickets_.release(channel);
    outcomes_.push_back({channel, sent.error()});
  }
  return sent;
}

task<status> channel_opener::await_answer(channel_id channel, unique_fd socket) {
  const waiter waits{&loop_, {}, steady_clock::now() + dial_timeout};
  auto answer = co_await next_packet(socket.get(), waits);
  const std::lock_guard lock{mutex_};
  // A node's client does not listen, and never borrows. If it kept the file, so would its forked
  // children, and with it all the memory of a node that has gone.
  if (dialing_.erase(channel) != 0)
    outcomes_.push_back({channel, link_from(std::move(socket), std::move(answer), config_.listen)});
  co_return status{};
}

} // namespace towpath::shm
