#include <towpath/node/cluster/seed_list.hpp>

#include <algorithm>

namespace towpath {

seed_list::seed_list(std::set<std::string> listed, bool prefers_ipv6)
    : listed_(std::move(listed)), prefers_ipv6_(prefers_ipv6) {
  for (const auto& each : listed_)
    if (const auto address = parse_address(each); address && !address->is_numeric())
      names_.push_back(*address);
  if (!names_.empty())
    due_ = {};
}

std::vector<host_port> seed_list::take_due(time_point now) {
  if (now < due_)
    return {};
  due_ = never;
  return has_tried_all() ? std::vector{names_[turn_++ % names_.size()]} : names_;
}

std::vector<std::string> seed_list::on_resolved(const host_port& name,
                                                const result<std::vector<host_port>>& found,
                                                time_point now) {
  auto& known = found_[name.to_string()];
  if (has_tried_all())
    due_ = now + look_up_interval;
  if (!found)
    return {};
  const auto before = std::exchange(known, {});
  const bool has_preferred = std::ranges::count(*found, prefers_ipv6_, &host_port::is_ipv6) != 0;
  for (const auto& each : *found)
    if (!has_preferred || each.is_ipv6() == prefers_ipv6_)
      known.insert(each.to_string());
  std::vector<std::string> gone;
  std::ranges::set_difference(before, addresses(), std::back_inserter(gone));
  return gone;
}

std::set<std::string> seed_list::addresses() const {
  auto all = listed_;
  for (const auto& [name, each] : found_)
    all.insert(each.begin(), each.end());
  return all;
}

} // namespace towpath
