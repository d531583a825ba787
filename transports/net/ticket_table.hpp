#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/result.hpp>
#include <towpath/core/time.hpp>

#include <map>
#include <string_view>
#include <vector>

namespace towpath {

/// The secrets of a listener's invitations. Each opens its channel once, within ten seconds, and
/// counts as a peer until the channel has closed. Not thread-safe.
class ticket_table {
public:
  /// A secret is this many hexadecimal digits.
  static constexpr std::size_t secret_size = 64;

  explicit ticket_table(std::size_t max_peers) : max_peers_(max_peers) {}

  /// Returns the secret. Channels must come in ascending order.
  result<std::string> issue(channel_id channel, time_point now);

  /// Uses a ticket up, and returns its channel.
  result<channel_id> redeem(std::string_view secret);

  /// The channel of a ticket that has been redeemed, for further connections of the same peer.
  result<channel_id> find_redeemed(std::string_view secret) const;

  /// Forgets a ticket that has not been redeemed. Returns whether there was one.
  bool revoke(channel_id channel) { return unused_.erase(channel) != 0; }

  /// For when the channel of a redeemed ticket has closed.
  void release(channel_id channel) { redeemed_.erase(channel); }

  /// Forgets the tickets that have expired unused. Their channels close with `expiry_error`.
  std::vector<channel_id> take_expired(time_point now);
  time_point next_expiry() const;
  static error expiry_error();

private:
  struct ticket {
    std::string secret;
    time_point expires;
  };

  using tickets = std::map<channel_id, ticket>;

  static result<channel_id> find(const tickets& among, std::string_view secret);

  std::size_t max_peers_;
  tickets unused_;
  tickets redeemed_;
};

} // namespace towpath
