#include <towpath/transports/net/ticket_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/units.hpp>

namespace towpath {
namespace {

constexpr auto lifetime = std::chrono::seconds{10};

} // namespace

result<std::string> ticket_table::issue(channel_id channel, time_point now) {
  if (unused_.size() + redeemed_.size() >= max_peers_)
    return fail(errc::overloaded, "{} clients are connected, which is the limit; raise max_clients",
                max_peers_);
  return (unused_[channel] = {random_token(secret_size / 2), now + lifetime}).secret;
}

result<channel_id> ticket_table::redeem(std::string_view secret) {
  TOWPATH_TRY(channel, find(unused_, secret));
  redeemed_.insert(unused_.extract(channel));
  return channel;
}

result<channel_id> ticket_table::find_redeemed(std::string_view secret) const {
  return find(redeemed_, secret);
}

std::vector<channel_id> ticket_table::take_expired(time_point now) {
  std::vector<channel_id> expired;
  while (next_expiry() <= now)
    expired.push_back(unused_.extract(unused_.begin()).key());
  return expired;
}

time_point ticket_table::next_expiry() const {
  return unused_.empty() ? never : unused_.begin()->second.expires;
}

error ticket_table::expiry_error() {
  return fail(errc::timeout, "the peer did not open the channel within {}",
              format_duration(lifetime));
}

result<channel_id> ticket_table::find(const tickets& among, std::string_view secret) {
  for (const auto& [channel, each] : among)
    if (same_secret(each.secret, secret))
      return channel;
  return fail(errc::unauthenticated, "the ticket is unknown, used or expired");
}

} // namespace towpath
