#include <towpath/transports/rdma/card_choice.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/rdma/topology.hpp>

#include <algorithm>
#include <tuple>

namespace towpath::rdma {
namespace {

/// The cards that were looked at, and what speaks against the others.
struct survey {
  void add(const verbs& api, ibv_device& listed, const rdma_settings& settings, bool named) {
    const auto card = device::open(api, listed, settings);
    const auto way = card ? (*card)->find_route() : card.error();
    if (way)
      routes.push_back(*way);
    else
      reasons.push_back(about(api.get_device_name(&listed), way.error()).message);
    // A card that was asked for is kept while its link is down, to be used when that comes back.
    if (way || (card && named))
      cards.push_back(*card);
  }

  card_list cards;
  /// Of those whose link is up.
  std::vector<route> routes;
  std::vector<std::string> reasons;
};

/// Looks at the cards that are `named`, or else at all, until `enough` have a link that is up.
result<survey> look_at_cards(const rdma_settings& settings, const std::vector<std::string>& named,
                             std::size_t enough) {
  TOWPATH_TRY(api, load_table<verbs>());
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list{api->get_device_list(&count),
                                                                  api->free_device_list};
  const std::span listed{list.get(), list ? static_cast<std::size_t>(count) : 0};
  if (listed.empty())
    return fail(errc::no_capable_backend, "no RDMA device was found");
  std::vector<std::string> present;
  for (auto* each : listed)
    present.emplace_back(api->get_device_name(each));
  survey found;
  for (const auto& name : named.empty() ? present : named)
    if (const auto at = std::ranges::find(present, name); at == present.end())
      found.reasons.push_back(fmt::format("{} is not one of {}", quote(name), join(present)));
    else if (found.routes.size() < enough)
      found.add(*api, *listed[at - present.begin()], settings, !named.empty());
  if (found.routes.empty())
    return fail(errc::no_capable_backend, "no RDMA device can be used ({})",
                join(found.reasons, "; "));
  return found;
}

std::vector<std::string> names_in(const std::string& list) {
  std::vector<std::string> names;
  for (auto& name : split(list, ','))
    if (!name.empty() && std::ranges::count(names, name) == 0)
      names.push_back(std::move(name));
  return names;
}

/// A management or storage card has at most half the speed of those that are meant for GPUs, or
/// else is on Ethernet beside InfiniBand.
card_list fastest_of(const survey& found) {
  const auto& best = *std::ranges::max_element(found.routes, {}, [](const route& each) {
    return std::pair{each.gigabits(), !each.is_ethernet()};
  });
  card_list kept;
  for (std::size_t at = 0; at < found.cards.size(); ++at)
    if (const auto& way = found.routes[at];
        way.is_ethernet() == best.is_ethernet() &&
        (2 * way.gigabits() > best.gigabits() || best.gigabits() == 0))
      kept.push_back(found.cards[at]);
  return kept;
}

card_list nearest_of(const card_list& cards, const gpu::device* target) {
  const auto distances =
      target != nullptr ? distances_to(cards, *target) : distances_to_this_thread(cards);
  card_list kept;
  for (std::size_t at = 0; at < cards.size() && kept.size() < max_cards; ++at)
    if (distances[at] == std::ranges::min(distances))
      kept.push_back(cards[at]);
  return kept;
}

/// The leading bytes that two addresses share, up to a /24 for IPv4 and else a /64. Past those,
/// addresses are alike only by chance.
std::ptrdiff_t shared_prefix(const gid& ours, const gid& theirs) {
  return std::min<std::ptrdiff_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin(),
                                  is_ipv4(ours) ? 15 : 8);
}

} // namespace

status check_for_cards() {
  TOWPATH_CHECK(look_at_cards({}, {}, 1));
  return {};
}

result<card_list> open_cards(const rdma_settings& settings, const gpu::device* target) {
  const auto named = names_in(settings.device);
  if (named.size() > max_cards)
    return fail(errc::invalid_argument, "rdma_device names {} cards; the limit is {}", named.size(),
                max_cards);
  TOWPATH_TRY(found, look_at_cards(settings, named, SIZE_MAX));
  if (named.empty())
    return nearest_of(fastest_of(found), target);
  if (!found.reasons.empty())
    note_warning("rdma_card_down", settings.device,
                 "some RDMA cards cannot be used: " + join(found.reasons, "; "));
  return found.cards;
}

std::vector<card_pair> pair_cards(std::span<const gid> local, std::span<const gid> remote,
                                  std::size_t spread) {
  // Machines that are built alike have their cards of the same place on the same switch.
  const auto shift = local.size() == remote.size() ? 0 : spread % remote.size();
  const auto count = std::max(local.size(), std::min<std::size_t>(remote.size(), 2));
  std::vector<card_pair> pairs;
  for (std::size_t number = 0; number < count; ++number) {
    const auto merit = [&](const card_pair& each) {
      return std::tuple{std::ranges::count(pairs, each) == 0,
                        shared_prefix(local[each.local], remote[each.remote]),
                        -std::ranges::count(pairs, each.remote, &card_pair::remote)};
    };
    std::vector<card_pair> candidates;
    candidates.reserve(remote.size());
    for (std::size_t step = 0; step < remote.size(); ++step)
      candidates.push_back({number % local.size(), (number + shift + step) % remote.size()});
    pairs.push_back(std::ranges::max(candidates, {}, merit));
  }
  return pairs;
}

} // namespace towpath::rdma
