#include <towpath/experts/router/router.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/guarded.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/router/attempt_events.hpp>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t max_hosts = 1024;
constexpr std::size_t max_problem_bytes = 1024;
constexpr unsigned max_connecting_workers = 16;

/// A host may have been added under another name.
std::string own_address_in(const std::shared_ptr<const catalogue>& offer) {
  return offer && !offer->peers.empty() ? offer->peers[0] : "";
}

result<std::shared_ptr<foreign_worker>> make_worker(const expert_host& wanted, bool tls) {
  if (tls || !(wanted.transport.empty() || wanted.transport == grpc_name))
    return fail(errc::invalid_argument, "{} is reached over plain gRPC, which rules out {}",
                quote(wanted.address), tls ? "tls" : quote(wanted.transport));
  TOWPATH_TRY(channel, grpc_channel());
  return channel.make_worker(wanted.address);
}

} // namespace

std::optional<error> router::host::problem() const {
  return only_contact ? std::nullopt : offer ? refusal : peer.failure();
}

result<std::shared_ptr<router>> router::create(client_environment world,
                                               const std::vector<expert_host>& hosts,
                                               experts_options options,
                                               std::function<void()> wake) {
  if (hosts.empty())
    return fail(errc::invalid_argument, "the list of expert hosts is empty");
  auto made = std::make_shared<router>(std::move(world), std::move(options), std::move(wake));
  for (const auto& each : hosts)
    if (const auto added = made->add(each); !added) {
      made->stop();
      return added.error();
    }
  return made;
}

router::router(client_environment world, experts_options options, std::function<void()> wake)
    : world_(std::move(world)), options_(std::move(options)), wake_(std::move(wake)),
      dialer_(std::make_shared<dialer>(world_, control::service::experts)),
      ledger_(options_.model) {}

result<std::list<router::host>::iterator> router::find(const std::string& address) {
  const auto found = std::ranges::find(hosts_, address, &host::address);
  if (found == hosts_.end())
    return fail(errc::not_found, "{} is not one of the hosts", quote(address));
  return found;
}

peer_link router::link_to(const expert_host& wanted) const {
  const auto& only = wanted.transport.empty() ? world_.required : wanted.transport;
  return peer_link{{{wanted.address}, only.empty() ? world_.transports : std::vector{only}}};
}

status router::add(expert_host wanted) {
  std::shared_ptr<foreign_worker> worker;
  if (wanted.address.starts_with(grpc_scheme)) {
    TOWPATH_TRY(made, make_worker(wanted, options_.tls));
    worker = std::move(made);
    wanted.transport = grpc_name;
  } else {
    TOWPATH_CHECK(world_.check_address(wanted.address));
    if (!wanted.transport.empty() && std::ranges::count(world_.transports, wanted.transport) == 0)
      TOWPATH_CHECK(backend_registry::global().validate(wanted.transport, {"transport", "frames"}));
  }
  const std::lock_guard lock{mutex_};
  removed_.erase(wanted.address);
  if (const auto known = find(wanted.address); known && (*known)->found) {
    restart(**known);
    hosts_.erase(*known);
    publish();
  }
  if (find(wanted.address))
    return fail(errc::invalid_argument, "{} is one of the hosts already", quote(wanted.address));
  if (hosts_.size() == max_hosts)
    return fail(errc::invalid_argument, "there are {} hosts already, which is the limit",
                max_hosts);
  if (worker && !worker_connector_)
    TOWPATH_CHECK(guarded([this] {
      worker_connector_ = world_.make_executor(max_connecting_workers);
      return status{};
    }));
  hosts_.push_back({wanted.address, link_to(wanted), false, std::move(worker)});
  await_first_tries();
  return {};
}

status router::remove(const std::string& address) {
  const std::lock_guard lock{mutex_};
  TOWPATH_TRY(found, find(address));
  restart(*found);
  hosts_.erase(found);
  removed_.insert(address);
  publish();
  return {};
}

status router::reconnect(const std::string& address) {
  const std::lock_guard lock{mutex_};
  TOWPATH_TRY(found, find(address));
  restart(*found);
  publish();
  await_first_tries();
  return {};
}

void router::reset() {
  const std::lock_guard lock{mutex_};
  for (auto& each : hosts_)
    restart(each);
  settled_ = false;
  publish();
  await_first_tries();
}

status router::require(const catalogue& own) {
  if (const auto current = table(); current->starting || current->model.hidden == 0)
    return why_unusable();
  const std::lock_guard lock{mutex_};
  if (!settled_)
    return fail(errc::stale_handle, "the router was reset during the call");
  std::vector<std::string> in_use;
  std::vector<std::string> refused;
  for (const auto& each : hosts_)
    if (each.offer && !each.refusal)
      in_use.push_back(each.address);
    else if (each.refusal && each.refusal->code == errc::stale_handle)
      refused.push_back(about(each.address, *each.refusal).message);
  const auto served = printable(table()->model.name);
  auto tried = ledger_;
  if (const auto same = tried.require(own); !same)
    return fail(errc::invalid_argument,
                "the hosts serve {}{}, which is not the checkpoint {}: {}; start them from that "
                "checkpoint, and call reset if they have been restarted since this router was made",
                served, in_use.empty() ? "" : " at " + join(in_use).substr(0, max_problem_bytes),
                printable(own.model.name), same.error().message);
  if (!refused.empty() && !missing().empty())
    return fail(errc::invalid_argument, "some experts of the checkpoint {} have no host: {}",
                printable(own.model.name), join(refused, "; ").substr(0, max_problem_bytes));
  ledger_ = std::move(tried);
  publish();
  return {};
}

void router::stop() {
  std::unique_lock lock{mutex_};
  wake_ = [] {};
  for (auto& each : hosts_)
    restart(each);
  hosts_.clear();
  publish();
  // Events take the lock, so whatever waits for their threads is let go without it.
  const auto control = std::exchange(world_.control, nullptr);
  const auto connector = std::exchange(worker_connector_, nullptr);
  lock.unlock();
  dialer_->stop();
}

void router::await_first_tries() {
  connecting_until_ = deadline_after(now(), options_.connect_timeout);
  wake_();
}

time_point router::advance() {
  const std::lock_guard lock{mutex_};
  const auto at = now();
  // A worker is compared with the hosts, so it is tried after them.
  const bool hosts_tried =
      std::ranges::all_of(hosts_, [](const host& each) { return each.worker || each.tried(); });
  const bool any_in_use = !table()->links.empty();
  bool changed = false;
  auto next = never;
  for (auto& each : hosts_)
    if (each.link || (each.worker ? hosts_tried : !(each.only_contact && any_in_use))) {
      changed = advance(each, at) || changed;
      next = std::min({next, each.peer.next_wakeup(),
                       each.search ? advance(each.address, *each.search, at) : never});
    }
  if (changed)
    follow_catalogues();
  if (connecting_until_ != never &&
      (at >= connecting_until_ || std::ranges::all_of(hosts_, &host::tried))) {
    connecting_until_ = never;
    changed = !std::exchange(settled_, true) || changed;
  }
  if (changed)
    publish();
  return std::min(next, connecting_until_);
}

/// Returns whether an attempt has timed out.
bool router::advance(host& each, time_point now) {
  const auto attempt = each.peer.advance(now);
  const bool timed_out = each.link && (attempt || each.peer.is_waiting());
  if (timed_out) {
    drop_attempt(each, fail(errc::timeout, "the channel did not open in time"));
    report(each);
  }
  if (attempt)
    start(each, *attempt);
  return timed_out;
}

time_point router::advance(const std::string& address, path_search& search, time_point now) {
  const auto attempt = search.peer.advance(now);
  if (attempt || search.peer.is_waiting()) {
    dialer_->hang_up(std::exchange(search.dial, {}));
    search.link = nullptr;
  }
  if (attempt) {
    search.link = std::make_shared<host_link>(address, world_.clock);
    search.dial =
        dialer_->dial(*attempt, std::make_shared<attempt_events>(weak_from_this(), search.link));
  }
  return search.peer.next_wakeup();
}

/// The calls on the old link go again on the new one. `on_catalogue` must follow.
void router::adopt(host& each, path_search found) {
  each.search.reset();
  drop_attempt(each, fail(errc::peer_lost, "a better transport has taken over"));
  each.peer = std::move(found.peer);
  each.link = std::move(found.link);
  each.dial = found.dial;
}

void router::start(host& each, const link_attempt& attempt) {
  each.link = std::make_shared<host_link>(each.address, world_.clock);
  const auto events = std::make_shared<attempt_events>(weak_from_this(), each.link);
  if (each.worker)
    worker_connector_->post([events, worker = each.worker] { events->connect(*worker); });
  else if (options_.discover && !each.found && each.peer.transport_index() == 0)
    world_.control->ask(
        each.address, control::list_expert_hosts{}, attempt.timeout,
        [events, attempt](const result<host_list>& listed) { events->on_survey(attempt, listed); });
  else
    each.dial = dialer_->dial(attempt, events);
}

/// `publish` must follow.
void router::drop_attempt(host& each, const error& reason) {
  dialer_->hang_up(std::exchange(each.dial, {}));
  if (const auto search = std::exchange(each.search, std::nullopt))
    dialer_->hang_up(search->dial);
  if (each.worker_path)
    worker_connector_->post([path = std::move(each.worker_path)] { path->stop(); });
  if (each.link)
    dropped_.emplace_back(std::move(each.link), reason);
  each.offer = nullptr;
  each.refusal.reset();
  each.standby_reported = false;
}

/// Has it tried again at once, as if it were new.
void router::restart(host& each) {
  drop_attempt(each, fail(errc::peer_lost, "the connection was closed"));
  each.peer.restart();
  each.only_contact = each.reported = false;
}

/// Adds the model's hosts among those that a node has listed. Returns whether to dial that node.
result<bool> router::take_survey(const host_list& listed) {
  // Once the weights are settled, a second model in the cluster changes nothing.
  const auto wanted = options_.model.empty() && settled_ ? table()->model.name : options_.model;
  std::set<std::string> models;
  std::vector<std::string> others;
  bool is_host = false;
  for (const auto& each : listed) {
    if (!wanted.empty() && each.model != wanted)
      continue;
    models.insert(quote(each.model));
    if (each.address.empty())
      is_host = true;
    else
      others.push_back(each.address);
  }
  if (models.size() > 1)
    return fail(errc::invalid_argument, "the cluster serves {}; name the model",
                join(std::vector(models.begin(), models.end()), " and "));
  for (const auto& address : others)
    add_found(address);
  // If the model has no host at all, the node's refusal gives the best reason.
  return is_host || others.empty();
}

void router::on_survey(host& each, const link_attempt& attempt, const result<host_list>& listed,
                       std::shared_ptr<link_events> events) {
  const auto is_host = listed ? take_survey(*listed) : listed.error();
  each.only_contact = is_host && !*is_host;
  if (!is_host)
    return on_failed(each, is_host.error());
  if (each.only_contact)
    return on_failed(each, fail(errc::not_found, "it does not host the model"));
  each.dial = dialer_->dial(attempt, std::move(events));
  wake_();
}

void router::on_catalogue(host& each, catalogue offer) {
  // A channel is of no use without a catalogue, so only that ends the attempt.
  each.peer.on_opened();
  if (auto better = each.offer ? std::nullopt : each.peer.better(now())) {
    note_warning("slower_transport", each.address, each.peer.describe_fallback());
    each.search = {std::move(*better)};
  }
  each.reported = false;
  each.offer = std::make_shared<const catalogue>(std::move(offer));
  each.link->on_catalogue(each.offer);
  publish();
  if (follow_catalogues())
    publish();
}

void router::on_failed(host& each, const error& reason) {
  each.peer.on_failed(reason, now());
  drop_attempt(each, reason);
  report(each);
  follow_catalogues();
  publish();
}

void router::report(host& each) {
  if (const auto problem = each.problem(); problem && !std::exchange(each.reported, true))
    log(log_level::warning, "the expert host {} is out of use: {}", each.address, problem->message);
}

void router::add_found(const std::string& address) {
  const auto is_it = [&address](const host& each) {
    return each.address == address || own_address_in(each.offer) == address;
  };
  if (hosts_.size() < max_hosts && !removed_.contains(address) &&
      std::ranges::none_of(hosts_, is_it))
    hosts_.push_back({address, link_to({address}), true});
}

/// Adds the hosts that those in use know of, and drops discovered ones that have left the cluster.
/// Returns whether it has dropped any.
bool router::follow_catalogues() {
  if (!options_.discover)
    return false;
  std::set<std::string> listed;
  std::set<std::string> added;
  for (const auto& each : hosts_) {
    if (each.offer && !each.refusal)
      listed.insert(each.offer->peers.begin(), each.offer->peers.end());
    if (!each.found)
      added.insert(own_address_in(each.offer));
  }
  const auto dropped = hosts_.remove_if([&](host& each) {
    // With no host left to ask, the lost ones are kept, in case they come back.
    const bool gone =
        each.tried() && !each.offer && !listed.empty() && !listed.contains(each.address);
    if (!each.found || !(gone || added.contains(each.address)))
      return false;
    restart(each);
    return true;
  });
  for (const auto& address : listed)
    add_found(address);
  return dropped != 0;
}

void router::admit(host& each, route_table& table) {
  if (each.worker && ledger_.can_compare_anew(*each.offer))
    return restart(each);
  const auto admitted = each.worker ? ledger_.admit_foreign(each.link, *each.offer, table)
                                    : ledger_.admit(each.link, *each.offer, table);
  if (!admitted && !(each.refusal && each.refusal->message == admitted.error().message))
    log(log_level::warning, "the expert host {}: {}", each.address, admitted.error().message);
  each.refusal = admitted ? std::nullopt : std::optional{admitted.error()};
}

/// Gives calls a new table. The requests on dropped links fail after that, so that their calls
/// find those links gone when they try again.
void router::publish() {
  if (!settled_)
    ledger_.clear();
  auto fresh = ledger_.empty_table();
  for (const bool foreign : {false, true})
    for (auto& each : hosts_)
      if (each.offer && (each.worker != nullptr) == foreign)
        admit(each, fresh);
  std::vector<std::string> problems;
  for (const auto& each : hosts_)
    if (const auto problem = each.problem())
      problems.push_back(about(each.address, *problem).message);
  fresh.problems = join(problems, "; ").substr(0, max_problem_bytes);
  has_had_model_ = has_had_model_ || fresh.model.hidden != 0;
  fresh.starting = !settled_ || !has_had_model_;
  fresh.seal(*table());
  for (auto& each : hosts_)
    if (settled_ && each.offer && !each.refusal && !each.standby_reported)
      if (const auto why = ledger_.why_standby(*each.offer); !why.empty()) {
        each.standby_reported = true;
        note_warning("last_resort_host", each.address,
                     fmt::format("the expert host {}: {}", each.address, why));
      }
  auto swapped = std::make_shared<const route_table>(std::move(fresh));
  {
    const std::lock_guard lock{table_mutex_};
    table_.swap(swapped);
  }
  for (const auto& [link, reason] : std::exchange(dropped_, {}))
    link->close(reason);
  wake_();
}

std::shared_ptr<const route_table> router::table() const {
  const std::lock_guard lock{table_mutex_};
  return table_;
}

bool router::is_connecting() const {
  const std::lock_guard lock{mutex_};
  return connecting_until_ != never;
}

status router::check_usable() const {
  return table()->links.empty() ? why_unusable() : status{};
}

error router::why_unusable() const {
  const std::lock_guard lock{mutex_};
  std::set<errc> codes;
  for (const auto& each : hosts_)
    if (const auto problem = each.problem(); !each.only_contact)
      codes.insert(problem ? problem->code : errc::unreachable);
  const auto code = codes.size() == 1 ? *codes.begin() : errc::unreachable;
  const auto problems = table()->problems;
  return fail(code, "no expert host can be used: {}",
              problems.empty() ? "none has answered" : problems);
}

experts_model router::model() const {
  const auto current = table();
  const auto& model = current->model;
  return {model.name, model.hidden, model.experts_per_layer, model.layers};
}

std::vector<expert_host_status> router::hosts() const {
  const std::lock_guard lock{mutex_};
  std::vector<expert_host_status> all;
  for (const auto& each : hosts_) {
    if (each.only_contact)
      continue;
    const auto problem = each.problem();
    all.push_back({each.address, each.peer.transport(),
                   problem      ? problem->message
                   : each.offer ? ""
                                : "connecting"});
    if (!each.offer)
      continue;
    all.back().numerics = each.offer->numerics;
    all.back().experts = each.offer->experts.size();
    all.back().answered = each.link->answered();
    all.back().late = each.link->late_since() != never;
    all.back().standby = problem ? "" : ledger_.why_standby(*each.offer);
  }
  return all;
}

experts_identity router::identity() const {
  const auto current = table();
  const std::array terms{current->changes,
                         current->has_last_resorts ? counted.other_numerics_rows.load() : 0};
  return {current->digest == 0 || current->starting ? "" : fmt::format("{:016x}", current->digest),
          checksum_of(std::as_bytes(std::span{terms}))};
}

std::vector<missing_experts> router::missing() const {
  const auto current = table();
  std::vector<missing_experts> all;
  for (const auto layer : current->model.layers) {
    missing_experts found{layer};
    for (std::uint32_t index = 0; index < current->model.experts_per_layer; ++index)
      if (current->find({layer, index})->replicas.empty())
        found.ids.push_back(index);
    if (!found.ids.empty())
      all.push_back(std::move(found));
  }
  return all;
}

experts_counters router::counters() const {
  return {counted.calls, counted.retries, counted.hedges, counted.other_numerics_rows};
}

} // namespace towpath::detail::experts
