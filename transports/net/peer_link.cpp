#include <towpath/transports/net/peer_link.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <utility>

namespace towpath {
namespace {

std::string list_of(const std::vector<error>& reasons) {
  std::vector<std::string> messages;
  messages.reserve(reasons.size());
  for (const auto& each : reasons)
    messages.push_back(each.message);
  return join(messages, "; ");
}

/// A Unix socket that cannot be reached is in another container, where it will stay.
bool is_lasting(const std::string& transport, const error& reason) {
  return reason.code == errc::no_capable_backend ||
         (reason.code == errc::unreachable && (transport == "shm" || transport == "cuda"));
}

} // namespace

std::optional<link_attempt> peer_link::advance(time_point now) {
  if (stage_ == stage::opening && now >= due_)
    on_failed(fail(errc::timeout,
                   "the channel did not open in time; is a firewall in front of its data ports?"),
              now);
  if (stage_ != stage::waiting || now < due_)
    return std::nullopt;
  stage_ = stage::asking;
  due_ = never;
  return link_attempt{++attempts_, address(), transport(), settings_.timeout};
}

void peer_link::on_ticket(time_point now) {
  stage_ = stage::opening;
  due_ = deadline_after(now, settings_.timeout);
}

void peer_link::on_opened() {
  stage_ = stage::open;
  better_transports_ = 0;
  due_ = never;
  failed_addresses_.clear();
  failure_.reset();
  settings_.retry.reset();
}

void peer_link::on_failed(const error& reason, time_point now) {
  const auto failed_at = std::exchange(stage_, stage::waiting);
  due_ = now;
  if (failed_at == stage::asking && reason.code != errc::no_capable_backend)
    return pass_over_address(reason, now);
  if (failed_at != stage::open || reason.code == errc::unreachable)
    return pass_over_transport(reason, now);
  // After `io`, a new channel of the same transport may work.
  if (reason.code != errc::io)
    rewind();
  back_off(reason, now);
}

void peer_link::pass_over_transport(const error& reason, time_point now) {
  passed_over_.push_back(about(transport(), reason));
  if (transport_ + 1 <
      (better_transports_ != 0 ? better_transports_ : settings_.transports.size())) {
    ++transport_;
    return;
  }
  // A transport that the peer lacks says less than one that was tried.
  auto code = errc::no_capable_backend;
  for (const auto& each : passed_over_)
    code = each.code == errc::no_capable_backend ? code : each.code;
  pass_over_address(fail(code, "no transport reaches {} ({})", address(), list_of(passed_over_)),
                    now);
}

void peer_link::pass_over_address(const error& reason, time_point now) {
  failed_addresses_.push_back(reason);
  passed_over_.clear();
  transport_ = 0;
  if (++address_ < settings_.addresses.size())
    return;
  back_off(failed_addresses_.size() == 1
               ? reason
               : fail(errc::unreachable, "no node can be used ({})", list_of(failed_addresses_)),
           now);
  rewind();
}

void peer_link::back_off(error reason, time_point now) {
  failure_ = std::move(reason);
  due_ = now + (better_transports_ != 0 ? search_ : settings_.retry).next();
}

void peer_link::rewind() {
  address_ = transport_ = 0;
  passed_over_.clear();
  failed_addresses_.clear();
}

std::optional<peer_link> peer_link::better(time_point now) const {
  bool may_pass = false;
  for (std::size_t at = 0; at < passed_over_.size(); ++at)
    may_pass = may_pass || !is_lasting(settings_.transports[at], passed_over_[at]);
  if (!is_open() || !may_pass)
    return std::nullopt;
  peer_link search{{{address()}, settings_.transports, settings_.timeout, settings_.retry}};
  search.better_transports_ = transport_;
  search.due_ = now + search.search_.next();
  return search;
}

std::string peer_link::describe_fallback() const {
  return fmt::format("{} is reached over {} until a better transport works ({})", address(),
                     transport(), list_of(passed_over_));
}

void peer_link::restart() {
  stage_ = stage::waiting;
  due_ = {};
  failure_.reset();
  settings_.retry.reset();
  rewind();
}

} // namespace towpath
