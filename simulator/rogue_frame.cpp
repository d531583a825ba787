#include <towpath/simulator/rogue_frame.hpp>

#include <towpath/kv/protocol.hpp>

namespace towpath::simulator {

frame rogue_frame(simulation& run) {
  const auto small = [&run](std::uint32_t bound) {
    return static_cast<std::uint32_t>(run.random(bound));
  };
  kv::request message{
      .verb = static_cast<kv::wire_verb>(run.chance(0.3) ? 32 + small(3) : 1 + small(10)),
      .chained = static_cast<std::uint8_t>(small(2)),
      .timeout_ms = small(200),
      .lease = lease_id{small(8)},
      .space = {"rogue", "", "", small(300), 1 + small(2)},
      .part = {small(2)},
      .checksums = std::vector<std::uint64_t>(small(3)),
      .damaged = small(3),
      .round = static_cast<kv::call_round>(small(3)),
      .purges = small(2),
      .to_tier = run.chance(0.2) ? "disk" : "",
      .rank = {small(2), 2}};
  // A few keys of its own, so that they repeat, and can be each other's parents.
  const auto key = [&] { return block_key{{static_cast<std::uint8_t>(small(4))}}; };
  for (auto count = small(4); count > 0; --count)
    message.keys.push_back(key());
  if (run.chance(0.5))
    message.parent.push_back(key());
  const bool notice = message.verb >= kv::wire_verb::release;
  frame made{notice ? frame_kind::notice : frame_kind::request, small(8), encode(message)};
  if (run.chance(0.2))
    made.payload[run.random(made.payload.size())] = static_cast<std::byte>(small(256));
  if (run.chance(0.1))
    made.payload.resize(run.random(made.payload.size()));
  return made;
}

} // namespace towpath::simulator
