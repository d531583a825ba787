#include <towpath/transports/shm/lobby.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/random.hpp>
#include <towpath/transports/shm/handshake.hpp>

#include <algorithm>
#include <filesystem>

#include <sys/socket.h>

namespace towpath::shm {
namespace {

constexpr std::uint64_t listener_key = 0;
constexpr auto patience = std::chrono::seconds{10};
constexpr std::size_t max_strangers = 64;

// Out of descriptors, the listener stays readable; without a pause the loop would spin.
constexpr auto accept_pause = std::chrono::milliseconds{100};

} // namespace

status lobby::listen() {
  if (!config_.listen)
    return {};
  std::error_code ignored;
  const auto address = config_.socket_path.empty()
                           ? "@towpath-" + random_token(16)
                           : std::filesystem::absolute(config_.socket_path, ignored).string();
  TOWPATH_TRY(socket, listen_at(address, config_.socket_mode));
  address_ = address;
  listener_ = std::move(socket);
  return poller_.watch(listener_.get(), listener_key);
}

void lobby::shut() {
  if (listener_ && address_[0] != '@')
    ::unlink(address_.c_str());
  listener_ = {};
  guests_.clear();
  departures_.clear();
  config_.exported = nullptr;
}

result<invitation> lobby::invite(std::size_t open_peers) {
  if (!listener_)
    return fail(errc::invalid_argument, "this transport does not listen");
  if (open_peers + count(role::invited) >= config_.max_peers)
    return fail(errc::overloaded, "{} clients are connected, which is the limit; raise max_clients",
                config_.max_peers);
  const auto secret = random_token(32);
  TOWPATH_TRY(channel, admit(role::invited, {}, secret));
  return invitation{channel, {"shm", address_, secret}};
}

result<channel_id> lobby::dial(const channel_ticket& ticket) {
  TOWPATH_TRY(socket, connect_to(ticket.address));
  TOWPATH_CHECK(send_hello(socket.get(), ticket.secret));
  return admit(role::dialing, std::move(socket));
}

void lobby::cancel(channel_id channel, const error& reason) {
  if (guests_.contains(channel))
    depart(channel, reason);
}

void lobby::on_ready(std::uint64_t key) {
  if (key == listener_key)
    return accept();
  const channel_id channel{key / 2};
  const auto found = guests_.find(channel);
  if (found == guests_.end() || !found->second.socket)
    return;
  auto& socket = found->second.socket;
  auto received = receive_packet(socket.get());
  if (!received)
    return depart(channel, received.error());
  if (!*received)
    return;
  if (found->second.as == role::stranger) {
    const auto greeted = greet(socket, **received);
    if (!greeted) {
      log(log_level::warning, "refused a shared-memory connection: {}", greeted.error().message);
      send_refusal(socket.get(), greeted.error());
    }
    return depart(channel, greeted.error());
  }
  auto welcomed = read_welcome(std::move(**received));
  if (!welcomed)
    return depart(channel, welcomed.error());
  depart(channel, std::make_shared<link>(std::move(socket), std::move(welcomed->rings),
                                         frame_pipe::end::dialer, std::move(welcomed->remote)));
}

time_point lobby::advance(time_point now) {
  if (now >= listen_again_)
    listen_again_ = poller_.watch(listener_.get(), listener_key) ? never : now + accept_pause;
  // All wait equally long, so the oldest is due first.
  while (!guests_.empty() && guests_.begin()->second.deadline <= now)
    depart(guests_.begin()->first,
           fail(errc::timeout, "the peer did not open the channel within {}",
                format_duration(patience)));
  return std::min(listen_again_, guests_.empty() ? never : guests_.begin()->second.deadline);
}

result<channel_id> lobby::admit(role as, unique_fd socket, std::string secret) {
  const channel_id channel{++last_channel_};
  if (socket)
    TOWPATH_CHECK(poller_.watch(socket.get(), socket_key(channel)));
  guests_.emplace(channel,
                  guest{as, steady_clock::now() + patience, std::move(socket), std::move(secret)});
  return channel;
}

std::size_t lobby::count(role as) const {
  return std::ranges::count_if(guests_, [as](const auto& each) { return each.second.as == as; });
}

void lobby::accept() {
  unique_fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
  if (!socket) {
    if (errno != EAGAIN) {
      poller_.forget(listener_.get());
      listen_again_ = steady_clock::now() + accept_pause;
    }
    return;
  }
  if (count(role::stranger) == max_strangers) {
    const auto oldest = std::ranges::find_if(
        guests_, [](const auto& each) { return each.second.as == role::stranger; });
    depart(oldest->first, error{});
  }
  static_cast<void>(admit(role::stranger, std::move(socket)));
}

status lobby::greet(unique_fd& socket, const packet& hello) {
  TOWPATH_TRY(secret, read_hello(hello));
  const auto invited = std::ranges::find_if(guests_, [&secret](const auto& each) {
    return each.second.as == role::invited && same_secret(each.second.secret, secret);
  });
  if (invited == guests_.end())
    return fail(errc::unauthenticated, "the ticket is unknown, used or expired");
  TOWPATH_TRY(rings, shared_file::create("towpath-rings", frame_pipe::shared_bytes,
                                         shared_file::mode::resident));
  TOWPATH_CHECK(send_welcome(socket.get(), rings, config_.exported.get()));
  depart(invited->first, std::make_shared<link>(std::move(socket), std::move(rings),
                                                frame_pipe::end::inviter, nullptr));
  return {};
}

void lobby::depart(channel_id channel, result<std::shared_ptr<link>> outcome) {
  const auto leaving = guests_.extract(channel);
  poller_.forget(leaving.mapped().socket.get());
  if (leaving.mapped().as != role::stranger)
    departures_.push_back({channel, std::move(outcome)});
}

} // namespace towpath::shm
