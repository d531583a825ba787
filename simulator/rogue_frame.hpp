#pragma once

#include <towpath/messages/control.hpp>
#include <towpath/messages/frame.hpp>
#include <towpath/simulator/simulation.hpp>

// Messages of each protocol that a node serves. Their fields are random, and their bytes are often
// damaged.
namespace towpath::simulator {

frame rogue_kv_frame(simulation& run);
frame rogue_expert_frame(simulation& run);

/// A sound hello makes the sender a member, so that its later frames reach the services.
frame rogue_hello(simulation& run, channel_id channel);
frame rogue_member_frame(simulation& run);

control::request rogue_control_request(simulation& run);

} // namespace towpath::simulator
