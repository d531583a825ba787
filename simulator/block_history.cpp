#include <towpath/simulator/block_history.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/kv/key_contents.hpp>

#include <algorithm>

namespace towpath::simulator {
namespace {

void add_keys(const kv_keys& keys, std::set<block_key>& to) {
  to.insert(keys.internals().blocks.begin(), keys.internals().blocks.end());
}

/// The blocks that a call has said are cached.
std::vector<block_key> found_by(const kv_call& call, const kv_outcome& outcome) {
  const auto& keys = call.keys.internals().blocks;
  const bool counts_leading =
      call.verb == kv_verb::lookup || call.verb == kv_verb::pin || call.verb == kv_verb::load;
  std::vector<block_key> found;
  for (std::size_t at = 0; at < keys.size(); ++at)
    if (counts_leading ? at < outcome.blocks
                       : call.verb == kv_verb::contains && outcome.flags.at(at))
      found.push_back(keys[at]);
  return found;
}

} // namespace

void block_history::on_submitted(std::uint64_t tag, const kv_call& call) {
  last_tag_ = tag;
  if (call.verb != kv_verb::store)
    return;
  stores_under_way_.emplace(tag, call.keys);
  add_keys(call.keys, stored_);
  for (auto& each : purges_)
    add_keys(call.keys, each.stored_since);
}

status block_history::on_ended(std::uint64_t tag, const kv_call& call,
                               const result<kv_outcome>& outcome) {
  stores_under_way_.erase(tag);
  if (!outcome)
    return {};
  const auto found = found_by(call, *outcome);
  const auto all_in = [&found](const std::set<block_key>& keys) {
    return std::ranges::all_of(found, [&keys](const auto& key) { return keys.contains(key); });
  };
  if (!all_in(stored_))
    return fail(errc::internal, "call {} found a block that nobody has stored", tag);
  // A lookup may believe a directory that has yet to hear of a purge, and a pin outlasts one.
  if (call.verb != kv_verb::load || call.lease != lease_id{})
    return {};
  bool follows_a_purge = false;
  for (const auto& each : purges_) {
    if (tag <= each.last_tag_before || each.model != call.keys.internals().model)
      continue;
    if (!all_in(each.stored_since))
      return fail(errc::internal, "call {} loaded a block that a purge had reported gone", tag);
    follows_a_purge = true;
  }
  loads_after_a_purge_ += follows_a_purge ? 1 : 0;
  return {};
}

std::size_t block_history::begin_purge(const std::string& model) {
  auto& begun = purges_.emplace_back(purge{model});
  for (const auto& [tag, keys] : stores_under_way_)
    add_keys(keys, begun.stored_since);
  return purges_.size() - 1;
}

} // namespace towpath::simulator
