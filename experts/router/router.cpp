#include <towpath/experts/router/router.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

using namespace std::chrono_literals;

constexpr duration min_backoff = 50ms;
constexpr duration max_backoff = 1s;
constexpr duration longest_opening = 5s;
constexpr std::size_t max_hosts = 1024;
constexpr std::size_t max_problem_bytes = 1024;

/// A host may have been added under another name.
std::string own_address_in(const std::shared_ptr<const catalogue>& offer) {
  return offer && !offer->peers.empty() ? offer->peers[0] : "";
}

} // namespace

result<std::list<router::host>::iterator> router::find(const std::string& address) {
  const auto found = std::ranges::find_if(
      hosts_, [&](const host& each) { return each.wanted.address == address; });
  if (found == hosts_.end())
    return fail(errc::not_found, "{} is not one of the hosts", quote(address));
  return found;
}

status router::add(const expert_host& host, std::shared_ptr<foreign_worker> worker) {
  const std::lock_guard lock{mutex_};
  removed_.erase(host.address);
  if (const auto known = find(host.address); known && (*known)->found) {
    restart(**known);
    hosts_.erase(*known);
    rebuild();
  }
  if (find(host.address))
    return fail(errc::invalid_argument, "{} is one of the hosts already", quote(host.address));
  if (hosts_.size() == max_hosts)
    return fail(errc::invalid_argument, "there are {} hosts already, which is the limit",
                max_hosts);
  hosts_.push_back({host, false, std::move(worker)});
  world_.wake();
  return {};
}

status router::remove(const std::string& address) {
  const std::lock_guard lock{mutex_};
  TOWPATH_TRY(found, find(address));
  restart(*found);
  hosts_.erase(found);
  removed_.insert(address);
  rebuild();
  return {};
}

status router::reconnect(const std::string& address) {
  const std::lock_guard lock{mutex_};
  TOWPATH_TRY(found, find(address));
  restart(*found);
  rebuild();
  return {};
}

void router::reset() {
  const std::lock_guard lock{mutex_};
  for (auto& each : hosts_)
    restart(each);
  settled_ = false;
  rebuild();
}

void router::settle_weights() {
  const std::lock_guard lock{mutex_};
  settled_ = true;
}

void router::close() {
  const std::lock_guard lock{mutex_};
  for (auto& each : hosts_)
    restart(each);
  hosts_.clear();
  rebuild();
  world_.connector = nullptr;
}

/// Drops its link, and has it tried again at once.
void router::restart(host& each) {
  if (each.link)
    world_.connector->post([link = each.link] { link->stop(); });
  each = {each.wanted, each.found, each.worker};
  world_.wake();
}

std::string router::transport_of(const host& each) const {
  return each.wanted.transport.empty() ? world_.transports.at(each.transport)
                                       : each.wanted.transport;
}

time_point router::maintain() {
  const std::lock_guard lock{mutex_};
  auto next = never;
  const bool hosts_tried =
      std::ranges::all_of(hosts_, [](const host& each) { return each.worker || each.tried; });
  for (auto& each : hosts_) {
    if (each.worker && each.attempt == 0 && !hosts_tried)
      continue;
    if (each.due <= now() && each.attempt != 0) {
      on_failed(each,
                fail(errc::timeout, "its {} channel did not open in time", transport_of(each)),
                true);
      rebuild();
    }
    if (each.due <= now()) {
      each.due = never;
      world_.connector->post([self = shared_from_this(), attempt = each.attempt = ++last_attempt_,
                              address = each.wanted.address, name = transport_of(each),
                              surveys = world_.survey && !each.found && each.transport == 0,
                              worker = each.worker] {
        self->connect(attempt, address, name, surveys && !worker, worker.get());
      });
    }
    next = std::min(next, each.due);
  }
  return next;
}

void router::connect(std::uint64_t attempt, const std::string& address,
                     const std::string& transport, bool surveys, foreign_worker* worker) {
  const auto find_attempt = [&] { return std::ranges::find(hosts_, attempt, &host::attempt); };
  if (const std::lock_guard lock{mutex_}; find_attempt() == hosts_.end())
    return;
  const auto survey = surveys ? world_.survey(address) : host_survey{};
  if (const std::lock_guard lock{mutex_}; survey && find_attempt() != hosts_.end()) {
    add_found(survey->others);
    if (!survey->is_host) {
      auto& contact = *find_attempt();
      restart(contact);
      contact.tried = contact.only_contact = true;
      contact.due = table()->links.empty() ? now() + max_backoff : never;
      return;
    }
  }
  const auto ticket = worker != nullptr ? channel_ticket{}
                      : survey          ? world_.attach(address, transport)
                                        : survey.error();
  const auto path = worker != nullptr ? worker->connect(*table())
                    : ticket          ? world_.make_transport(transport)
                                      : ticket.error();
  std::shared_ptr<host_link> link;
  if (path) {
    link = std::make_shared<host_link>(address, *path, world_.clock, [weak = weak_from_this()] {
      if (const auto self = weak.lock())
        self->on_change();
    });
    link->dial(*ticket);
  }
  std::unique_lock lock{mutex_};
  const auto each = find_attempt();
  if (each == hosts_.end()) {
    lock.unlock();
    return link ? link->stop() : void();
  }
  if (link) {
    each->only_contact = false;
    each->link = link;
    each->due = now() + longest_opening;
  } else {
    // If the node itself cannot be reached, no other transport will help.
    on_failed(*each, path.error(), ticket || path.error().code == errc::no_capable_backend);
    rebuild();
  }
  lock.unlock();
  on_change();
}

void router::on_failed(host& each, const error& reason, bool try_next_transport) {
  const auto before = each;
  restart(each);
  each.problem = reason;
  each.backoff = before.backoff;
  each.tried = before.tried;
  if (try_next_transport && each.wanted.transport.empty() &&
      before.transport + 1 < world_.transports.size()) {
    each.transport = before.transport + 1;
    return;
  }
  if (before.offer || !before.tried)
    log(log_level::warning, "the expert host {} is out of use: {}", each.wanted.address,
        reason.message);
  each.tried = true;
  each.backoff = std::clamp(each.backoff * 2, min_backoff, max_backoff);
  each.due = now() + each.backoff;
}

void router::on_change() {
  const std::lock_guard lock{mutex_};
  bool changed = false;
  for (auto& each : hosts_) {
    const auto offer = each.link ? each.link->offer() : each.offer;
    if (offer && *offer == each.offer)
      continue;
    changed = true;
    if (!offer) {
      on_failed(each, offer.error(), !each.offer || offer.error().code == errc::unreachable);
      continue;
    }
    each.offer = *offer;
    each.due = never;
    each.backoff = {};
    each.tried = true;
  }
  if (changed) {
    rebuild();
    follow_catalogues();
  }
  world_.wake();
}

void router::add_found(std::span<const std::string> addresses) {
  for (const auto& address : addresses) {
    const auto is_it = [&address](const host& each) {
      return each.wanted.address == address || own_address_in(each.offer) == address;
    };
    if (hosts_.size() < max_hosts && !removed_.contains(address) &&
        std::ranges::none_of(hosts_, is_it))
      hosts_.push_back({{address, world_.found_transport}, true});
  }
  world_.wake();
}

void router::follow_catalogues() {
  if (!world_.survey)
    return;
  std::set<std::string> listed;
  std::set<std::string> added;
  for (const auto& each : hosts_) {
    if (each.offer && !each.problem)
      listed.insert(each.offer->peers.begin(), each.offer->peers.end());
    if (!each.found)
      added.insert(own_address_in(each.offer));
  }
  const auto dropped = hosts_.remove_if([&](host& each) {
    const auto& address = each.wanted.address;
    // With no host left to ask, those that were lost are the best hope.
    const bool gone = each.tried && !each.offer && !listed.empty() && !listed.contains(address);
    if (!each.found || !(gone || added.contains(address)))
      return false;
    restart(each);
    return true;
  });
  if (dropped != 0)
    rebuild();
  add_found(std::vector(listed.begin(), listed.end()));
  for (auto& each : hosts_)
    if (each.only_contact && each.attempt == 0 && table()->links.empty())
      each.due = std::min(each.due, now() + max_backoff);
}

void router::admit(host& each, route_table& table) {
  if (each.worker && ledger_.can_compare_anew(*each.offer))
    return restart(each);
  const auto admitted = each.worker ? ledger_.admit_foreign(each.link, *each.offer, table)
                                    : ledger_.admit(each.link, *each.offer, table);
  if (!admitted && !(each.problem && each.problem->message == admitted.error().message))
    log(log_level::warning, "the expert host {}: {}", each.wanted.address,
        admitted.error().message);
  each.problem = admitted ? std::nullopt : std::optional{admitted.error()};
}

void router::rebuild() {
  if (!settled_)
    ledger_.clear();
  auto fresh = ledger_.empty_table();
  for (const bool foreign : {false, true})
    for (auto& each : hosts_)
      if (each.offer && (each.worker != nullptr) == foreign)
        admit(each, fresh);
  std::vector<std::string> problems;
  for (const auto& each : hosts_)
    if (each.problem)
      problems.push_back(about(each.wanted.address, *each.problem).message);
  fresh.problems = join(problems, "; ").substr(0, max_problem_bytes);
  table_ = std::make_shared<const route_table>(std::move(fresh));
}

bool router::has_tried_all() const {
  const std::lock_guard lock{mutex_};
  return std::ranges::all_of(hosts_, &host::tried);
}

error router::why_unusable() const {
  const std::lock_guard lock{mutex_};
  std::set<errc> codes;
  for (const auto& each : hosts_)
    if (!each.only_contact)
      codes.insert(each.problem ? each.problem->code : errc::unreachable);
  const auto code = codes.size() == 1 ? *codes.begin() : errc::unreachable;
  const auto problems = table()->problems;
  return fail(code, "no expert host can be used: {}",
              problems.empty() ? "none has answered" : problems);
}

std::vector<expert_host_status> router::hosts() const {
  const std::lock_guard lock{mutex_};
  std::vector<expert_host_status> all;
  for (const auto& each : hosts_) {
    if (each.only_contact)
      continue;
    all.push_back({each.wanted.address, transport_of(each),
                   each.problem ? each.problem->message
                   : each.offer ? ""
                                : "connecting"});
    if (!each.offer)
      continue;
    all.back().numerics = each.offer->numerics;
    all.back().experts = each.offer->experts.size();
    all.back().answered = each.link->answered();
    all.back().late = each.link->late_since() != never;
    all.back().standby = each.problem ? "" : ledger_.why_standby(*each.offer);
  }
  return all;
}

} // namespace towpath::detail::experts
