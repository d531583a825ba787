#include <towpath/simulator/simulated_cluster.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/simulator/node_parts.hpp>

namespace towpath::simulator {
namespace {

constexpr std::size_t seed_nodes = 3;

} // namespace

struct simulated_cluster::parts {
  simulation& run;
  std::shared_ptr<simulated_control> control;
  std::vector<simulated_node> nodes;
  std::shared_ptr<std::vector<process_id>> clients = std::make_shared<std::vector<process_id>>();
};

result<simulated_cluster> simulated_cluster::spawn(simulation& run, std::size_t nodes,
                                                   const node_config& config) {
  simulated_cluster made;
  made.parts_ = std::make_shared<parts>(parts{
      run, std::make_shared<simulated_control>(run, std::make_shared<simulated_network>(run))});
  while (made.size() < nodes)
    TOWPATH_CHECK(made.add_node(config));
  return made;
}

result<std::size_t> simulated_cluster::add_node(node_config config) {
  // As in a deployment, all have the same short list, which some are on themselves.
  std::vector<std::string> seeds;
  while (seeds.size() < seed_nodes)
    seeds.push_back(address(seeds.size()));
  config.listen = address(size());
  config.cluster = {join(seeds, ",")};
  const simulated_node::parts plan{.run = parts_->run,
                                   .config = std::move(config),
                                   .control = parts_->control,
                                   .is_member = true,
                                   .clients = parts_->clients};
  TOWPATH_TRY(node, plan.start());
  parts_->nodes.push_back(node);
  return size() - 1;
}

simulated_process simulated_cluster::add_process() {
  return {parts_->run, parts_->control, parts_->clients->emplace_back(parts_->run.new_process())};
}

std::size_t simulated_cluster::size() const {
  return parts_->nodes.size();
}

simulated_node simulated_cluster::node(std::size_t index) const {
  return parts_->nodes.at(index);
}

std::string simulated_cluster::address(std::size_t index) const {
  return fmt::format("node-{}:7411", index);
}

std::string simulated_cluster::addresses() const {
  std::vector<std::string> all;
  while (all.size() < size())
    all.push_back(address(all.size()));
  return join(all, ",");
}

status simulated_cluster::restart(std::size_t index, bool power_lost) {
  TOWPATH_TRY(fresh, parts_->nodes.at(index).restart(power_lost));
  parts_->nodes[index] = fresh;
  return {};
}

void simulated_cluster::partition(const std::vector<process_id>& side) {
  parts_->run.note(fmt::format("{} processes are cut off", side.size()));
  network().partition({side.begin(), side.end()});
}

bool simulated_cluster::has_converged() const {
  const std::size_t alive = std::ranges::count_if(parts_->nodes, &simulated_node::alive);
  return std::ranges::all_of(parts_->nodes, [alive](const simulated_node& each) {
    if (!each.alive())
      return true;
    const auto leader = each.internals().leader();
    return leader && each.internals().life->current() == life_cycle::stage::ready &&
           leader->stats().members == alive;
  });
}

simulated_network& simulated_cluster::network() const {
  return parts_->control->network();
}

} // namespace towpath::simulator
