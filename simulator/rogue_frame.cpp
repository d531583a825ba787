#include <towpath/simulator/rogue_frame.hpp>

#include <towpath/kv/protocol.hpp>

namespace towpath::simulator {
namespace {

kv::request rogue_request(simulation& run) {
  const auto small = [&run](std::uint32_t bound) {
    return static_cast<std::uint32_t>(run.random(bound));
  };
  kv::block_request blocks{.chained = static_cast<std::uint8_t>(small(2)),
                           .space = {"rogue", "", "", small(300), 1 + small(2)},
                           .part = {small(2)},
                           .timeout_ms = small(200)};
  // A few keys of its own, so that they repeat, and can be each other's parents.
  const auto key = [&] { return block_key{{static_cast<std::uint8_t>(small(4))}}; };
  for (auto count = small(4); count > 0; --count)
    blocks.keys.push_back(key());
  if (run.chance(0.5))
    blocks.parent.push_back(key());
  const lease_id lease{small(8)};
  const auto round = static_cast<kv::call_round>(small(3));
  const std::string to_tier = run.chance(0.2) ? "disk" : "";
  const kv_rank rank{small(2), 2};
  const std::vector<kv::request> all{
      kv::lookup_request{blocks.keys, blocks.chained},
      kv::probe_request{blocks.keys},
      kv::remove_request{blocks.keys},
      kv::pin_request{blocks, round},
      kv::allocate_request{blocks, round, small(2), 0, to_tier},
      kv::commit_request{lease, std::vector<std::uint64_t>(small(3))},
      kv::place_request{blocks, "", to_tier},
      kv::flush_request{},
      kv::join_request{"", rank, blocks.space, blocks.timeout_ms},
      kv::acknowledge_request{"", rank, blocks.timeout_ms},
      kv::release_notice{lease},
      kv::damage_notice{lease, small(3)},
      kv::heartbeat_notice{}};
  return all[run.random(all.size())];
}

} // namespace

frame rogue_frame(simulation& run) {
  const auto message = rogue_request(run);
  frame made{is_notice(verb_of(message)) ? frame_kind::notice : frame_kind::request, run.random(8),
             encode(message)};
  if (run.chance(0.2))
    made.payload[run.random(made.payload.size())] = static_cast<std::byte>(run.random(256));
  if (run.chance(0.1))
    made.payload.resize(run.random(made.payload.size()));
  return made;
}

} // namespace towpath::simulator
