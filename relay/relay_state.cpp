#include <towpath/relay/relay_state.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/relay/environment.hpp>

#include <algorithm>

namespace towpath::detail::relay {
namespace {

std::vector<std::string> names_of(const std::vector<named_transport>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const auto& each : paths)
    names.push_back(each.name);
  return names;
}

} // namespace

relay_state::relay_state(host& io, const environment& world, const slot_ends& slots)
    : host_(io), path_names_(names_of(world.paths)), paths_left_out_(world.paths_left_out),
      pool_(world.memory, world.pool_size()), publisher_(io, operations_, pool_, slots.sender),
      fetcher_(io, operations_, path_names_, world.memory->id(), world.rank, slots.receiver) {}

void relay_state::apply(order&& next) {
  publisher_.take_held_puts();
  std::visit([this](auto& wanted) { this->handle(wanted); }, next.content);
}

void relay_state::on_opened(link_id link) {
  if (fetcher_.owns(link))
    fetcher_.on_opened(link);
}

void relay_state::on_frame(link_id link, const frame& received) {
  if (fetcher_.owns(link))
    fetcher_.on_frame(link, received);
  else
    publisher_.on_frame(link, received);
}

void relay_state::on_closed(link_id link, const error& reason) {
  if (fetcher_.owns(link))
    fetcher_.on_closed(link, reason);
  else
    publisher_.on_closed(link, reason);
}

time_point relay_state::settle(time_point now) {
  publisher_.settle(now);
  operations_.advance(now);
  fetcher_.advance(now);
  const auto next_yield = publisher_.settle(now);
  return std::min({next_yield, operations_.next_wakeup(), fetcher_.next_wakeup()});
}

void relay_state::abandon(const error& reason) {
  fetcher_.stop_direct_gets();
  publisher_.withdraw_all(reason);
  operations_.abandon(reason);
}

void relay_state::handle(const close_order& wanted) {
  fetcher_.stop_direct_gets();
  publisher_.stop_holding();
  operations_.close(wanted, host_.time());
}

void relay_state::handle(const release_order& wanted) {
  publisher_.release(wanted.id);
  fetcher_.release(wanted.id);
}

void relay_state::handle(const report_order& wanted) {
  publisher_.collect_all();
  auto& made = *wanted.into;
  made.stats = {pool_.capacity(), pool_.used(), publisher_.quarantined_bytes(), operations_.size(),
                publisher_.staging_fallbacks()};
  made.route = fetcher_.route_to(wanted.about);
  if (made.route)
    made.route->reasons.insert(made.route->reasons.begin(), paths_left_out_.begin(),
                               paths_left_out_.end());
  wanted.completion->end(pool_.audit());
}

void relay_state::handle(const control::call& wanted) {
  if (const auto path = admit(wanted.content))
    host_.invite(*path, wanted.respond);
  else
    wanted.respond(path.error());
}

result<std::size_t> relay_state::admit(const control::request& wanted) const {
  const auto* asked = std::get_if<control::attach>(&wanted);
  if (asked == nullptr || asked->wanted != control::service::relay)
    return fail(errc::not_implemented, "what listens there is a relay, and not a node");
  if (asked->expected != pool_.memory()->id())
    return fail(errc::stale_handle, "the metadata is from an earlier run of the sender");
  const auto path = std::ranges::find(path_names_, asked->transport);
  if (path == path_names_.end())
    return fail(errc::no_capable_backend, "it does not offer the transport {}",
                quote(asked->transport));
  return static_cast<std::size_t>(path - path_names_.begin());
}

} // namespace towpath::detail::relay
