#include <towpath/kv/leader/lease_table.hpp>

#include <towpath/core/log.hpp>

namespace towpath::kv {
namespace {

constexpr std::size_t max_leases_per_client = 16384;
constexpr std::size_t max_leased_blocks_per_client = 4 * max_blocks_per_call;

holder_id holder_of(channel_id client) {
  return static_cast<holder_id>(client);
}

/// The bytes of a request's part of some blocks, if all cells had one size.
std::uint64_t part_bytes(const block_request& wanted, std::size_t blocks) {
  return blocks * wanted.space.block_bytes * wanted.part.size() / wanted.space.cells;
}

} // namespace

lease_table::lease_table(const leader_config& config, tier_stack& tiers, outbox& out,
                         cache_counters& counters)
    : config_(config), tiers_(tiers), out_(out), counters_(counters),
      ledger_(config.client_write_limit, config.lease_timeout) {
  for (const auto& path : config.paths)
    traffic_.insert(traffic_.end(), {{path, "load"}, {path, "store"}});
}

void lease_table::on_opened(channel_id client) {
  ledger_.open(holder_of(client));
}

bool lease_table::is_open(channel_id client) const {
  return ledger_.accounts().contains(holder_of(client));
}

void lease_table::heard_from(channel_id client) {
  ledger_.heard_from(holder_of(client));
}

void lease_table::on_closed(channel_id client, time_point now) {
  for (const auto& ended : ledger_.close(holder_of(client)))
    give_back(client, ended.asset, false, now);
}

status lease_table::admit(channel_id client, std::size_t blocks) const {
  const auto& held = ledger_.accounts().at(holder_of(client));
  if (held.leases.size() >= max_leases_per_client ||
      held.items + blocks > max_leased_blocks_per_client)
    return fail(errc::overloaded, "this client holds {} leases on {} blocks; release some first",
                held.leases.size(), held.items);
  return {};
}

std::uint64_t lease_table::write_bytes(channel_id client) const {
  return ledger_.accounts().at(holder_of(client)).charged;
}

template <class Reply>
void lease_table::grant(call_id call, ledger::lease lent, Reply content, time_point now) {
  lent.items = lent.asset.blocks.size();
  if (lent.items == 0)
    return out_.answer(call, std::move(content));
  content.blocks = static_cast<std::uint32_t>(lent.items);
  content.heartbeat_ms = static_cast<std::uint32_t>(
      std::max<std::int64_t>(ledger_.heartbeat_interval() / std::chrono::milliseconds{1}, 1));
  out_.add({call.client, call.number, std::move(content), tiers_.take_order(lent.asset.blocks)});
  ledger_.grant(holder_of(call.client), lease_id{call.number}, std::move(lent), now);
}

void lease_table::grant_pin(call_id call, const block_request& wanted, std::vector<block_id> blocks,
                            pin_reply content, time_point now) {
  const auto moved_bytes = part_bytes(wanted, blocks.size());
  grant(call, {.asset = {std::move(blocks), {}, moved_bytes, now}, .if_hung = when_hung::revoke},
        std::move(content), now);
}

void lease_table::grant_allocation(call_id call, allocate_request wanted,
                                   std::vector<block_id> blocks, allocate_reply content,
                                   time_point now) {
  const auto count = blocks.size();
  ledger::lease lent{.asset = {std::move(blocks), wanted.part, part_bytes(wanted, count), now},
                     .charge = count * footprint(wanted.space.block_bytes),
                     .if_hung = when_hung::quarantine};
  if (count != 0 && !tiers_.slow().empty())
    lent.asset.store = std::make_unique<allocate_request>(std::move(wanted));
  grant(call, std::move(lent), std::move(content), now);
}

bool lease_table::contains(call_id call) const {
  return ledger_.find(holder_of(call.client), lease_id{call.number}) != nullptr;
}

result<commit_reply> lease_table::commit(channel_id client, const commit_request& wanted,
                                         time_point now) {
  const auto* found = ledger_.find(holder_of(client), wanted.lease);
  if (found == nullptr || found->quarantined) {
    release(client, wanted.lease, now);
    return fail(
        errc::stale_handle,
        "the store's lease has ended: it was released, or the client was silent for over {}",
        format_duration(config_.lease_timeout));
  }
  const auto width = found->asset.part.size();
  if (width == 0 || wanted.checksums.size() != found->items * width)
    return fail(errc::protocol, "a commit does not match its lease");
  const auto ended = ledger_.release(holder_of(client), wanted.lease);
  const auto& lent = ended->asset;
  const auto written_at = config_.wall_clock();
  commit_reply content;
  for (std::size_t at = 0; at < lent.blocks.size(); ++at)
    ++(tiers_.memory().commit(lent.blocks[at], lent.part,
                              std::span{wanted.checksums}.subspan(at * width, width), written_at)
           ? content.blocks
           : content.refused);
  counters_.stored_blocks += content.blocks;
  tiers_.await_other_parts(lent.blocks.back(), now);
  if (lent.store)
    tiers_.write_behind(*lent.store, kind_of_use(*lent.store));
  give_back(client, lent, true, now);
  return content;
}

void lease_table::release(channel_id client, lease_id id, time_point now) {
  if (const auto ended = ledger_.release(holder_of(client), id))
    give_back(client, ended->asset, false, now);
}

void lease_table::give_back(channel_id client, const leased_blocks& lent, bool committed,
                            time_point now) {
  const bool abandoned = !committed && !lent.part.empty();
  for (const auto block : lent.blocks) {
    if (abandoned)
      tiers_.memory().abandon(block, lent.part);
    tiers_.memory().drop(block);
  }
  if (!abandoned) {
    auto& traffic = traffic_[2 * path_and_channel_of(client).first + (committed ? 1 : 0)];
    traffic.bytes += lent.moved_bytes;
    traffic.latency.add(now - lent.granted);
  }
  tiers_.signal_room();
}

void lease_table::report_damage(channel_id client, const damage_notice& report) {
  const auto* found = ledger_.find(holder_of(client), report.lease);
  if (found == nullptr || report.damaged >= found->items)
    return;
  const auto block = found->asset.blocks[report.damaged];
  if (tiers_.memory().state(block) != block_state::whole)
    return;
  log(log_level::warning, "a block in the {} tier failed its checksum and was dropped",
      config_.tier_name);
  ++counters_.checksum_failures;
  // The other tiers may have copied the damage.
  tiers_.remove(tiers_.memory().key_of(block), miss_reason::damaged);
}

void lease_table::advance(time_point now) {
  for (const auto& hung : ledger_.advance(now)) {
    const auto client = static_cast<channel_id>(hung.holder);
    counters_.expired_leases += hung.quarantined.size() + hung.revoked.size();
    // The client may still write to the bytes. The keys are freed, so that others can store them.
    for (const auto* lent : hung.quarantined)
      for (const auto block : lent->asset.blocks)
        tiers_.memory().remove(block);
    for (const auto& pin : hung.revoked)
      give_back(client, pin.asset, false, now);
    tiers_.signal_room();
    log(log_level::warning, "client {} hangs: {} pins came back, and {} are quarantined",
        static_cast<std::uint64_t>(client), hung.revoked.size(), format_size(write_bytes(client)));
  }
}

std::pair<std::uint64_t, std::uint64_t> lease_table::moved_bytes() const {
  std::pair<std::uint64_t, std::uint64_t> total;
  for (std::size_t at = 0; at < traffic_.size(); ++at)
    (at % 2 == 0 ? total.first : total.second) += traffic_[at].bytes;
  return total;
}

lease_table::holdings lease_table::held_by(channel_id client) const {
  const auto found = ledger_.accounts().find(holder_of(client));
  if (found == ledger_.accounts().end())
    return {};
  holdings held{.quarantined_bytes = found->second.quarantined};
  for (const auto& [id, lent] : found->second.leases) {
    ++(lent.asset.part.empty() ? held.pins : held.allocations);
    held.last_granted = std::max(held.last_granted, lent.asset.granted);
  }
  return held;
}

void lease_table::add_stats(cache_stats& totals) const {
  totals.clients = ledger_.accounts().size();
  totals.traffic = traffic_;
  for (const auto& [holder, held] : ledger_.accounts()) {
    totals.leases += held.leases.size();
    if (held.quarantined != 0)
      totals.quarantined.push_back({static_cast<std::uint64_t>(holder), held.quarantined});
  }
}

status lease_table::audit(std::map<block_id, std::uint32_t>& holds) const {
  for (const auto& [holder, held] : ledger_.accounts())
    for (const auto& [id, lent] : held.leases)
      for (const auto block : lent.asset.blocks)
        ++holds[block];
  return ledger_.audit();
}

} // namespace towpath::kv
