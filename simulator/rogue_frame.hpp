#pragma once

#include <towpath/messages/frame.hpp>
#include <towpath/simulator/simulation.hpp>

namespace towpath::simulator {

/// A request of the KV protocol with random fields, and often with damaged bytes.
frame rogue_frame(simulation& run);

} // namespace towpath::simulator
