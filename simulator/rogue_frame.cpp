#include <towpath/simulator/rogue_frame.hpp>

#include <towpath/experts/protocol.hpp>
#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/kv/leader/placement/placement_protocol.hpp>
#include <towpath/kv/protocol.hpp>
#include <towpath/node/cluster/membership.hpp>
#include <towpath/simulator/node_parts.hpp>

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
      kv::heartbeat_notice{},
      kv::locate_request{blocks.keys, static_cast<kv::locate_purpose>(small(5)), blocks.timeout_ms},
      kv::watch_request{small(4)},
      kv::places_request{blocks.keys},
      kv::shortfall_notice{blocks.space, blocks.keys, small(100), small(9)},
      kv::stop_notice{blocks.keys, small(7)}};
  return all[run.random(all.size())];
}

frame damaged(simulation& run, frame made) {
  if (run.chance(0.2))
    made.payload[run.random(made.payload.size())] = static_cast<std::byte>(run.random(256));
  if (run.chance(0.1))
    made.payload.resize(run.random(made.payload.size()));
  return made;
}

/// Mostly in range, and otherwise far outside it.
std::uint32_t index_below(simulation& run, std::uint32_t bound) {
  return static_cast<std::uint32_t>(run.random(run.chance(0.85) ? bound : UINT32_MAX));
}

kv::peers::message rogue_placement(simulation& run) {
  namespace peers = kv::peers;
  const auto number = run.random(4);
  peers::offer offer{number,
                     static_cast<peers::motive>(run.random(4)),
                     index_below(run, 9),
                     {"rogue", "", "", run.random(300), 1}};
  for (auto count = run.random(4); count > 0; --count) {
    offer.keys.push_back({{static_cast<std::uint8_t>(run.random(4))}});
    offer.parents.push_back({{static_cast<std::uint8_t>(run.random(4))}});
    offer.idle_ms.push_back(index_below(run, 9));
    offer.checksums.push_back(number);
    offer.locations.locations.push_back({0, index_below(run, 4), 1});
    offer.locations.extents.push_back({0, index_below(run, 512), index_below(run, 512)});
  }
  const std::vector<peers::message> all{
      peers::report{index_below(run, 9999), index_below(run, 9999), run.random(UINT64_MAX),
                    index_below(run, 9), index_below(run, 2)},
      offer,
      peers::copied{number},
      peers::confirm{number, offer.checksums},
      peers::kept{number, std::vector(run.random(4), static_cast<peers::taken>(run.random(4)))},
      peers::drop{static_cast<std::uint8_t>(run.random(2)), offer.keys},
      peers::branch{number, run.random(9), {}, index_below(run, 4)},
      peers::stopped{index_below(run, 7), offer.keys}};
  return all[run.random(all.size())];
}

} // namespace

frame rogue_kv_frame(simulation& run) {
  const auto message = rogue_request(run);
  const auto kind = is_notice(verb_of(message)) ? frame_kind::notice : frame_kind::request;
  return damaged(run, {kind, run.random(8), encode(message)});
}

frame rogue_expert_frame(simulation& run) {
  constexpr auto hidden = checkpoint_hidden;
  detail::experts::forward_request message{.layer = index_below(run, checkpoint_layers),
                                           .hidden =
                                               run.chance(0.8) ? hidden : index_below(run, 99),
                                           .timeout_ms = index_below(run, 200)};
  for (auto rows = run.random(4); rows > 0; --rows) {
    message.tokens.push_back(index_below(run, 2));
    message.experts.push_back(index_below(run, checkpoint_experts));
  }
  const auto kind = run.chance(0.8) ? frame_kind::request : frame_kind::notice;
  return damaged(run,
                 {kind, run.random(8), encode(message, run.random(3) * hidden * sizeof(float))});
}

frame rogue_hello(simulation& run, channel_id channel) {
  wire_writer write;
  write(peer_version, oldest_peer_version, incarnation{run.random(UINT64_MAX)}, channel,
        std::string{"rogue:1"}, std::vector<std::string>{}, byte_buffer(run.random(12)));
  return damaged(run, {frame_kind::notice, membership::hello_topic, write.take()});
}

frame rogue_member_frame(simulation& run) {
  constexpr auto placement_topic = membership::first_service_topic + 5;
  if (run.chance(0.4))
    return damaged(run, {frame_kind::notice, placement_topic, encode(rogue_placement(run))});
  kv::directory_message message{.verb = static_cast<kv::directory_verb>(run.random(6)),
                                .number = run.random(64),
                                .view = run.random(3),
                                .purpose = static_cast<kv::locate_purpose>(run.random(5))};
  for (auto count = run.random(4); count > 0; --count) {
    (run.chance(0.5) ? message.tags : message.lost_tags).push_back(run.random(4));
    message.keys.push_back({{static_cast<std::uint8_t>(run.random(4))}});
    // Members are believed, so it names none that exists.
    message.sightings.push_back({incarnation{run.random(4)}, index_below(run, 4)});
  }
  // To any service but the directory, which is the first, these are just bytes.
  const auto topic = membership::first_service_topic + (run.chance(0.5) ? 0 : run.random(7));
  return damaged(run, {frame_kind::notice, topic, encode(message)});
}

control::request rogue_control_request(simulation& run) {
  const auto reach = static_cast<control::scope>(run.random(4));
  const std::string text(run.random(4), static_cast<char>(run.random(256)));
  const control::credit_holder holder{text, run.random(2)};
  const std::vector<control::request> all{
      control::attach{static_cast<control::service>(run.random(5)), incarnation{run.random(2)},
                      text},
      control::join{static_cast<std::uint16_t>(run.random(4)), 2},
      control::get_status{reach},
      control::purge{reach, {{"rogue" + text}}},
      control::list_expert_hosts{reach},
      control::change_experts{run.chance(0.5), text, text},
      control::acquire_credit{holder, run.random(UINT64_MAX)},
      control::release_credit{holder, lease_id{run.random(4)}},
      control::revoke_credits{holder}};
  return all[run.random(all.size())];
}

} // namespace towpath::simulator
