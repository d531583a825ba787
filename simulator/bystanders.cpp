#include <towpath/simulator/bystanders.hpp>

#include <towpath/kv/directory/directory.hpp>
#include <towpath/simulator/kv_workload.hpp>
#include <towpath/simulator/node_parts.hpp>

namespace towpath::simulator {
namespace {

// Asking for a ticket, opening a channel, and the lookup itself.
constexpr int lookup_messages = 6;

} // namespace

void bystanders::start() {
  run_.add_check("harm stays local", [self = shared_from_this()] { return self->check_delays(); });
}

void bystanders::act() {
  const auto caller = client_of(run_.random(cluster_.size()));
  if (!caller)
    return;
  const auto& model = kv_workload::models()[0];
  const auto keys = kv_workload::random_prompt(run_, model);
  const auto buffer = std::make_shared<block_buffer>(model, kv_rank{}, keys);
  const bool loads = run_.chance(0.5);
  const kv_call call{loads ? kv_verb::load : kv_verb::lookup, keys, buffer->tensors()};
  const auto due = caller->due.insert(
      run_.now() + (loads ? call.timeout
                          : kv::directory::max_rounds * kv::directory::answer_timeout +
                                lookup_messages * run_.faults().longest_delay));
  caller->caller.ask<msg::kv_reply>(caller->actor, msg::kv_request{call},
                                    [weak = weak_from_this(), whose = std::weak_ptr{caller}, buffer,
                                     loads, due](const result<msg::kv_reply>& got) {
                                      const auto self = weak.lock();
                                      const auto owner = whose.lock();
                                      if (!self || !owner)
                                        return;
                                      owner->due.erase(due);
                                      const auto outcome = got ? got->outcome : got.error();
                                      if (outcome && loads && !buffer->has_blocks(outcome->blocks))
                                        self->run_.violate(
                                            "right bytes or none: a bystander loaded wrong bytes");
                                      self->on_ended(*owner, outcome);
                                    });
}

bool bystanders::is_idle() const {
  return std::ranges::all_of(clients_, [](const auto& each) { return each.second->due.empty(); });
}

/// Replaces a client that has been excused. Null while the node is in no state to take a new one.
std::shared_ptr<bystanders::client> bystanders::client_of(std::size_t at) {
  if (const auto found = clients_.find(at); found != clients_.end()) {
    if (!is_excused(*found->second))
      return found->second;
    run_.kill(clients_.extract(found).mapped()->process);
  }
  const auto node = cluster_.node(at);
  const auto& parts = node.internals();
  // A new process is on the same side of a partition as process zero.
  if (!is_within_reach(node, {}) || parts.life->current() == life_cycle::stage::joining ||
      parts.crashed_at == run_.now())
    return nullptr;
  const auto process = cluster_.add_process();
  cluster_.network().shelter(process.id());
  const auto actor = *process.spawn_kv_client(cluster_.address(at), kv_workload::models()[0]);
  return clients_[at] = std::make_shared<client>(
             client{node, process.id(), actor, {run_, process.id()}, parts.crashed_at});
}

bool bystanders::is_within_reach(const simulated_node& node, process_id from) const {
  return node.alive() && run_.state_of(node.process()) == process_state::running &&
         !cluster_.network().is_cut(node.process(), from);
}

bool bystanders::is_excused(client& each) const {
  each.excused = each.excused || !is_within_reach(each.node, each.process) ||
                 each.node.internals().crashed_at != each.node_crashed_at;
  return each.excused;
}

void bystanders::on_ended(client& caller, const result<kv_outcome>& outcome) {
  if (is_excused(caller))
    return;
  if (!outcome)
    return run_.violate("harm stays local: a call on a healthy node failed: " +
                        outcome.error().message);
  for (std::size_t at = 0; at < cluster_.size(); ++at)
    if (!is_within_reach(cluster_.node(at), caller.process)) {
      ++calls_beside_a_fault_;
      return;
    }
}

status bystanders::check_delays() const {
  for (const auto& [at, each] : clients_)
    if (!is_excused(*each) && !each->due.empty() && run_.now() > *each->due.begin())
      return fail(errc::internal, "a call on {}, which is healthy, is held up",
                  cluster_.address(at));
  return {};
}

} // namespace towpath::simulator
