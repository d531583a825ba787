#include <towpath/simulator/kv_workload.hpp>

#include <towpath/kv/client/call_gpus.hpp>
#include <towpath/simulator/node_parts.hpp>

namespace towpath::simulator {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t clients_at_once = 5;
constexpr std::size_t ended_buffers_watched = 16;

} // namespace

const std::array<kv_model, 2>& kv_workload::models() {
  static const std::array both{kv_model{"small", "1", dtype::u8, 2, {{2, 16, 16}}},
                               kv_model{"large", "1", dtype::u8, 2, {{2, 33, 7}, {4, 20, 20}}}};
  return both;
}

kv_keys kv_workload::prompt(const kv_model& model, std::uint64_t path, std::size_t blocks) {
  std::vector<token_id> tokens(model.block_tokens * blocks);
  for (std::size_t block = 0; block < blocks; ++block)
    tokens[block * model.block_tokens] = static_cast<token_id>(path >> block & 1U);
  return *kv_keys::from_tokens(model, tokens);
}

kv_keys kv_workload::random_prompt(simulation& run, const kv_model& model) {
  const auto path = run.random(1U << max_prompt_blocks);
  return prompt(model, path, 1 + run.random(max_prompt_blocks));
}

kv_workload::kv_workload(simulation& run, connector connect, bool with_disk, bool with_gpus)
    : run_(run), connect_(std::move(connect)), with_disk_(with_disk) {
  if (with_gpus)
    gpu_.emplace(run);
}

void kv_workload::start() {
  const auto self = shared_from_this();
  run_.add_check("every operation ends once, by its deadline",
                 [self] { return self->check_deadlines(); });
  run_.add_check("ended means untouched",
                 [self] { return self->check_untouched(ended_buffers_watched); });
  while (clients_.size() < clients_at_once)
    clients_.push_back(connect());
}

void kv_workload::act() {
  auto& chosen = clients_[run_.random(clients_.size())];
  const auto roll = run_.random(925);
  if (roll < 780) {
    submit(chosen, new_call(*chosen));
  } else if (roll < 840 && !calls_.empty()) {
    const auto& [tag, newest] = *calls_.rbegin();
    newest.owner->caller.tell(newest.owner->link.actor, msg::kv_cancel{tag});
  } else if (roll < 880) {
    release_one(*chosen);
  } else if (roll < 905) {
    freeze_for_a_while(run_, chosen->link.process, longest_freeze);
  } else {
    run_.kill(chosen->link.process);
    chosen = connect();
  }
}

status kv_workload::finish() {
  TOWPATH_CHECK(run_.run_for(longest_freeze + longest_timeout + 1ms));
  for (const auto& each : clients_)
    while (!each->leases.empty())
      release_one(*each);
  TOWPATH_CHECK(run_.run_for(run_.faults().longest_delay * 2 + 1ms));
  const auto untouched = check_untouched(ended_buffers_.size());
  return untouched ? untouched : about("ended means untouched", untouched.error());
}

std::shared_ptr<kv_workload::client> kv_workload::connect() {
  const auto& model = models().at(run_.chance(0.7) ? 0 : 1);
  const auto rank =
      run_.chance(0.6) ? kv_rank{} : kv_rank{static_cast<std::uint32_t>(run_.random(2)), 2};
  const auto link = connect_(model, rank);
  return std::make_shared<client>(client{link, {run_, link.process}, model, rank});
}

kv_call kv_workload::new_call(client& owner) {
  const auto timeout = run_.random_time(run_.chance(0.3) ? duration{50ms} : longest_timeout);
  if (!owner.leases.empty() && run_.chance(0.4)) {
    auto use = owner.leases.back();
    if (use.verb == kv_verb::store)
      owner.leases.pop_back();
    use.timeout = timeout;
    return use;
  }
  const auto keys = random_prompt(run_, owner.model);
  const auto verb = run_.chance(0.6) ? (run_.chance(0.5) ? kv_verb::load : kv_verb::store)
                                     : static_cast<kv_verb>(run_.random(10));
  kv_call call{.verb = verb, .keys = keys, .timeout = timeout};
  if (with_disk_ && (verb == kv_verb::place || run_.chance(0.1)))
    call.to_tier = run_.chance(0.7) ? "disk" : "memory";
  if (run_.chance(0.3))
    call.on_layer = [](std::size_t) {};
  return call;
}

void kv_workload::submit(const std::shared_ptr<client>& owner, kv_call call) {
  auto buffer = std::make_shared<block_buffer>(owner->model, owner->rank, call.keys);
  if (call.verb == kv_verb::store)
    buffer->fill();
  if (gpu_ && run_.chance(0.75))
    call.gpus = std::make_shared<kv::call_gpus>(kv::call_gpus{buffer->move_to(*gpu_)});
  call.tensors = buffer->tensors();
  const auto tag = ++last_tag_;
  if (history)
    history->on_submitted(tag, call);
  calls_.emplace(tag, call_in_flight{owner, call, run_.now(), buffer});
  owner->caller.ask<msg::kv_reply>(
      owner->link.actor, msg::kv_request{call, tag},
      [weak = weak_from_this(), tag](const result<msg::kv_reply>& got) {
        if (const auto self = weak.lock())
          self->on_ended(tag, got ? got->outcome : got.error());
      });
}

void kv_workload::release_one(client& owner) {
  if (owner.leases.empty())
    return;
  owner.caller.tell(owner.link.actor, msg::kv_release{owner.leases.front().lease});
  owner.leases.erase(owner.leases.begin());
}

void kv_workload::on_ended(std::uint64_t tag, const result<kv_outcome>& outcome) {
  const auto entry = calls_.extract(tag);
  if (entry.empty())
    return run_.violate(fmt::format("every operation ends once: call {} ended twice", tag));
  const auto& ended = entry.mapped();
  const auto code = outcome.error().code;
  run_.note(fmt::format("call {} ends: {}", tag,
                        outcome ? std::to_string(outcome->blocks) : outcome.error().message));
  if (const auto truth = history ? history->on_ended(tag, ended.call, outcome) : status{}; !truth)
    run_.violate(about("reports are true", truth.error()).message);
  if (outcome)
    on_success(tag, ended, *outcome);
  else if (code == errc::protocol || code == errc::invalid_argument)
    run_.violate("a sound call failed: " + outcome.error().message);
  else
    ++(code == errc::timeout     ? counts.timeouts
       : code == errc::cancelled ? counts.cancellations
                                 : counts.other_errors);
  ended.buffer->poison();
  ended_buffers_.push_back(ended.buffer);
}

void kv_workload::on_success(std::uint64_t tag, const call_in_flight& ended,
                             const kv_outcome& outcome) {
  const auto verb = ended.call.verb;
  if (verb == kv_verb::load && !ended.buffer->has_blocks(outcome.blocks))
    run_.violate(fmt::format("right bytes or none: call {} loaded wrong bytes", tag));
  if (verb == kv_verb::store &&
      outcome.blocks + outcome.skipped + outcome.refused != ended.call.keys.size())
    run_.violate(fmt::format("reports are true: the counts of store {} do not add up", tag));
  counts.verified_blocks += verb == kv_verb::load ? outcome.blocks : 0;
  counts.flushes += verb == kv_verb::flush ? 1 : 0;
  counts.stored_blocks += verb == kv_verb::store ? outcome.blocks : 0;
  if (outcome.lease != lease_id{})
    ended.owner->leases.push_back({.verb = verb == kv_verb::pin ? kv_verb::load : kv_verb::store,
                                   .keys = ended.call.keys,
                                   .lease = outcome.lease});
}

status kv_workload::check_deadlines() const {
  for (const auto& [tag, each] : calls_) {
    const auto process = each.owner->link.process;
    // A frozen client may not have seen the call before it thawed.
    if (run_.state_of(process) == process_state::running &&
        run_.now() > std::max(each.submitted, run_.state_since(process)) + each.call.timeout)
      return fail(errc::internal, "call {} is past its deadline", tag);
  }
  return {};
}

status kv_workload::check_untouched(std::size_t newest) const {
  for (const auto& buffer : std::span{ended_buffers_}.last(std::min(newest, ended_buffers_.size())))
    if (!buffer->is_poisoned())
      return fail(errc::internal, "a buffer was written after its call had ended");
  return {};
}

void freeze_for_a_while(simulation& run, process_id process, duration longest) {
  run.freeze(process);
  run.after(run.random_time(longest), [&run, process] { run.thaw(process); });
}

status check_nothing_is_left(const simulated_node& node) {
  const auto state = node.internals().leader();
  if (!state)
    return {};
  const auto stats = state->stats();
  if (stats.leases + stats.waiting_stores + state->index().held_bytes() != 0)
    return fail(errc::internal, "nothing leaks: {} leases and {} waiting stores are left",
                stats.leases, stats.waiting_stores);
  return {};
}

} // namespace towpath::simulator
