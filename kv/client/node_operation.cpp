#include <towpath/kv/client/node_operation.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/units.hpp>

#include <array>

namespace towpath::kv {
namespace {

struct verb_facts {
  std::string_view name;
  wire_verb first_request;
};

constexpr std::array<verb_facts, 16> verbs{{{"lookup", wire_verb::lookup},
                                            {"contains", wire_verb::probe},
                                            {"is_being_stored", wire_verb::probe},
                                            {"remove", wire_verb::remove},
                                            {"pin", wire_verb::pin},
                                            {"load", wire_verb::pin},
                                            {"allocate", wire_verb::allocate},
                                            {"store", wire_verb::allocate},
                                            {"flush", wire_verb::flush},
                                            {"the transfer", wire_verb::place},
                                            {"the copy", wire_verb::heartbeat},
                                            {"joining the group", wire_verb::join},
                                            {"holders", wire_verb::locate},
                                            {"note_stop", wire_verb::report_stop},
                                            {"watching", wire_verb::watch},
                                            {"finding places", wire_verb::find_places}}};

} // namespace

bool load_promise::blame(const error& failure) {
  if (failure.code != errc::timeout && failure.code != errc::peer_lost)
    return false;
  broken_by = failure.code == errc::timeout ? miss_reason::timed_out : miss_reason::holder_lost;
  return true;
}

std::string_view node_operation::name() const {
  return verbs.at(static_cast<std::size_t>(verb)).name;
}

wire_verb node_operation::first_request() const {
  return verbs.at(static_cast<std::size_t>(verb)).first_request;
}

error node_operation::timed_out(bool copying) const {
  return fail(errc::timeout, "{} did not end within {}: {}", name(), format_duration(timeout),
              copying ? "its bytes were still being copied"
              : verb == kv_verb::flush
                  ? "the slower tiers are still writing, or the node does not answer"
              : writes() ? "the node does not answer, or leases hold all of its room"
                         : "the node does not answer");
}

} // namespace towpath::kv
