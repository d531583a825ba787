#include <towpath/experts/router/route_table.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>

namespace towpath::detail::experts {

const route* route_table::find(expert_id id) const {
  const auto layer = std::ranges::lower_bound(model.layers, id.layer);
  if (layer == model.layers.end() || *layer != id.layer || id.index >= model.experts_per_layer)
    return nullptr;
  return &routes[(layer - model.layers.begin()) * model.experts_per_layer + id.index];
}

route_table weight_ledger::empty_table() const {
  route_table table{model_, std::vector<route>(model_.layers.size() * model_.experts_per_layer)};
  for (const auto& [id, known] : known_)
    table.routes[table.find(id) - table.routes.data()].fingerprint = known.fingerprint;
  return table;
}

status weight_ledger::check(const catalogue& offer) const {
  const auto& model = offer.model;
  if (!wanted_name_.empty() && model.name != wanted_name_)
    return fail(errc::not_found, "it serves {}, not {}", quote(model.name), quote(wanted_name_));
  if (model_.hidden != 0 &&
      std::tie(model.fingerprint, model.hidden, model.experts_per_layer, model.layers) !=
          std::tie(model_.fingerprint, model_.hidden, model_.experts_per_layer, model_.layers))
    return fail(errc::stale_handle, "it is refused: its {} has other weights than the {} in use",
                quote(model.name), quote(model_.name));
  for (const auto& [id, fingerprint] : offer.experts)
    if (const auto found = known_.find(id);
        found != known_.end() && found->second.fingerprint != fingerprint)
      return fail(errc::stale_handle,
                  "it is refused: it has other weights for expert {} of layer {}", id.index,
                  id.layer);
  return {};
}

status weight_ledger::admit(const std::shared_ptr<host_link>& link, const catalogue& offer,
                            route_table& table) {
  TOWPATH_CHECK(check(offer));
  if (model_.hidden == 0) {
    model_ = offer.model;
    table = empty_table();
  }
  table.links.push_back(link);
  for (const auto& [id, fingerprint] : offer.experts) {
    const auto& known =
        known_.try_emplace(id, known_expert{fingerprint, offer.numerics}).first->second;
    auto& way = table.routes[table.find(id) - table.routes.data()];
    way.fingerprint = known.fingerprint;
    way.replicas.push_back({link.get(), compare_numerics(known.numerics, offer.numerics)});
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
