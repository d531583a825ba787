#include <towpath/experts/router/route_table.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/experts/outline.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

std::uint64_t hash_of(const std::string& numerics) {
  return checksum_of(std::as_bytes(std::span{numerics}));
}

} // namespace

const route* route_table::find(expert_id id) const {
  const auto layer = std::ranges::lower_bound(model.layers, id.layer);
  if (layer == model.layers.end() || *layer != id.layer || id.index >= model.experts_per_layer)
    return nullptr;
  return &routes[(layer - model.layers.begin()) * model.experts_per_layer + id.index];
}

std::vector<expert_id> route_table::samples_of_partial_hosts() const {
  std::vector<expert_id> ids;
  for (const auto& link : links)
    if (const auto offer = link->offer();
        offer && *offer && is_outline((*offer)->model.fingerprint) && !(*offer)->experts.empty())
      ids.push_back((*offer)->experts.back().id);
  return ids;
}

void route_table::seal(const route_table& previous) {
  std::vector terms{model.fingerprint};
  bool is_known = model.hidden != 0;
  for (const auto& way : routes) {
    // Calls go to the replicas that agree best with the usual numerics.
    const auto best = std::ranges::max_element(way.replicas, {}, &replica::agrees);
    const auto first = terms.size();
    for (const auto& each : way.replicas)
      if (each.agrees == best->agrees) {
        is_known = is_known && !each.foreign;
        terms.push_back(each.numerics);
      } else {
        has_last_resorts = true;
      }
    const auto own = terms.begin() + static_cast<std::ptrdiff_t>(first);
    std::sort(own, terms.end());
    terms.erase(std::unique(own, terms.end()), terms.end());
    terms.push_back(way.replicas.empty() ? 0 : way.fingerprint);
  }
  digest = is_known ? checksum_of(std::as_bytes(std::span{terms})) : 0;
  changes = previous.changes + (digest == previous.digest ? 0 : 1);
}

route_table weight_ledger::empty_table() const {
  route_table table{model_, std::vector<route>(model_.layers.size() * model_.experts_per_layer)};
  for (const auto& [id, known] : known_)
    table.routes[table.find(id) - table.routes.data()].fingerprint = known.fingerprint;
  return table;
}

bool weight_ledger::is_the_model(const model_identity& model) const {
  return fits(model.fingerprint) &&
         std::tie(model.hidden, model.experts_per_layer, model.layers) ==
             std::tie(model_.hidden, model_.experts_per_layer, model_.layers);
}

bool weight_ledger::fits(std::uint64_t fingerprint) const {
  return std::ranges::all_of(
      fingerprints_, [fingerprint](auto each) { return may_be_one_model(each, fingerprint); });
}

status weight_ledger::check(const catalogue& offer) const {
  const auto& model = offer.model;
  if (!wanted_name_.empty() && model.name != wanted_name_)
    return fail(errc::not_found, "it serves {}, not {}", quote(model.name), quote(wanted_name_));
  const auto other = [&](std::string_view where) {
    return fail(errc::stale_handle, "it is refused: its {} has other weights{} than the {}",
                quote(model.name), where,
                own_name_.empty() ? quote(model_.name) + " in use"
                                  : "checkpoint " + printable(own_name_));
  };
  if (model_.hidden != 0 && !is_the_model(model))
    return other("");
  for (const auto& [id, fingerprint] : offer.experts) {
    const auto known = known_.find(id);
    const auto own = own_.find(id);
    if ((known != known_.end() && known->second.fingerprint != fingerprint) ||
        (own != own_.end() && own->second != fingerprint))
      return other(fmt::format(" for expert {} of layer {}", id.index, id.layer));
  }
  return {};
}

status weight_ledger::require(const catalogue& own) {
  if (!is_the_model(own.model) || !fits(own.outline))
    return fail(errc::invalid_argument, "the experts' sizes, activation or weights differ");
  for (const auto& [id, fingerprint] : own.experts) {
    const auto known = known_.find(id);
    const auto earlier = own_.find(id);
    if ((known != known_.end() && known->second.fingerprint != fingerprint) ||
        (earlier != own_.end() && earlier->second != fingerprint))
      return fail(errc::invalid_argument, "expert {} of layer {} has other weights", id.index,
                  id.layer);
  }
  own_name_ = own.model.name;
  fingerprints_.insert({own.model.fingerprint, own.outline});
  for (const auto& [id, fingerprint] : own.experts)
    own_.emplace(id, fingerprint);
  return {};
}

status weight_ledger::admit(const std::shared_ptr<host_link>& link, const catalogue& offer,
                            route_table& table) {
  TOWPATH_CHECK(check(offer));
  if (model_.hidden == 0) {
    model_ = offer.model;
    table = empty_table();
  }
  fingerprints_.insert(offer.model.fingerprint);
  table.links.push_back(link);
  const auto numerics = hash_of(offer.numerics);
  for (const auto& [id, fingerprint] : offer.experts) {
    const auto& known =
        known_.try_emplace(id, known_expert{fingerprint, offer.numerics, numerics}).first->second;
    auto& way = table.routes[table.find(id) - table.routes.data()];
    way.fingerprint = known.fingerprint;
    const auto agrees = compare_numerics(known.numerics, offer.numerics);
    way.replicas.push_back(
        {link.get(), agrees, false, agrees == agreement::all ? known.hash : numerics});
  }
  return {};
}

status weight_ledger::admit_foreign(const std::shared_ptr<host_link>& link, const catalogue& offer,
                                    route_table& table) {
  if (model_.hidden == 0)
    return fail(errc::unreachable, "no Towpath host has described the model");
  auto compared = offer;
  std::erase_if(compared.experts, [](const held_expert& each) { return each.fingerprint == 0; });
  TOWPATH_CHECK(check(compared));
  table.links.push_back(link);
  for (const auto& [id, fingerprint] : offer.experts) {
    if (!known_.contains(id))
      foreign_numerics_.try_emplace(id, offer.numerics);
    table.routes[table.find(id) - table.routes.data()].replicas.push_back(
        {link.get(), compare_numerics(usual_numerics(id), offer.numerics), true});
  }
  return {};
}

const std::string& weight_ledger::usual_numerics(expert_id id) const {
  const auto known = known_.find(id);
  return known != known_.end() ? known->second.numerics : foreign_numerics_.at(id);
}

std::string weight_ledger::why_standby(const catalogue& offer) const {
  const auto differs = [&](const held_expert& each) {
    return compare_numerics(usual_numerics(each.id), offer.numerics) != agreement::all;
  };
  const auto first = std::ranges::find_if(offer.experts, differs);
  if (first == offer.experts.end())
    return {};
  return fmt::format("it is a last resort for {} of its {} experts: {}",
                     std::ranges::count_if(offer.experts, differs), offer.experts.size(),
                     describe_difference(offer.numerics, usual_numerics(first->id)));
}

bool weight_ledger::can_compare_anew(const catalogue& offer) const {
  return std::ranges::all_of(offer.experts, [](auto each) { return each.fingerprint == 0; }) &&
         std::ranges::any_of(offer.experts, [this](auto each) { return known_.contains(each.id); });
}

} // namespace towpath::detail::experts
