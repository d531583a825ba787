#pragma once

#include <stand_ins/verbs/fabric.hpp>
#include <support/checks.hpp>

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/rdma/card_choice.hpp>

#include <fmt/format.h>

#include <cstdlib>

// The machine's RDMA cards, which are the Soft-RoCE guest's or the stand-in's.
namespace towpath::test {

inline verbs::fabric& stand_in() {
  auto* found = verbs::fabric::find();
  if (found == nullptr)
    throw std::runtime_error{"this test needs the stand-in for libibverbs on LD_LIBRARY_PATH"};
  return *found;
}

/// A RoCE card on the network `network`, with the address 10.0.`network`.`host`.
inline verbs::card_facts roce_card(const std::string& name, int network, int host) {
  return {name, {{fmt::format("::ffff:10.0.{}.{}", network, host)}}, network};
}

/// Whether a test that needs the stand-in, or one that needs Soft-RoCE, can run.
template <bool StandIn>
boost::test_tools::assertion_result is_on_stand_in(boost::unit_test::test_unit_id) {
  boost::test_tools::assertion_result verdict{(verbs::fabric::find() != nullptr) == StandIn};
  verdict.message() << (StandIn ? "it steers the stand-in" : "the stand-in is for one process");
  return verdict;
}

/// Takes the link of rxe2 down, and with it that of rxe3, or brings it back.
inline void set_second_link(bool up) {
  if (auto* fabric = verbs::fabric::find())
    return fabric->set_link("rxe2", up ? verbs::link_state::up : verbs::link_state::down);
  // NOLINTNEXTLINE(concurrency-mt-unsafe, bugprone-command-processor)
  BOOST_REQUIRE(std::system(up ? "/bin/ip link set veth2 up" : "/bin/ip link set veth2 down") == 0);
}

/// Counts the registrations of all processes on some cards, from the outside: Soft-RoCE numbers
/// them in turn, and puts the number in their keys.
class registration_counter {
public:
  explicit registration_counter(const std::string& cards)
      : cards_(must(rdma::open_cards({cards}))) {}

  /// Since the last call.
  std::uint64_t count() {
    std::uint64_t total = 0;
    for (const auto& card : cards_)
      total += must(card->register_memory({page_.data(), page_.size()}, 0))->lkey >> 8U;
    return total - std::exchange(total_, total) - cards_.size();
  }

private:
  rdma::card_list cards_;
  mapping page_ = must(mapping::anonymous(page_size));
  std::uint64_t total_ = 0;
};

/// The latest message of this kind about this subject.
inline std::string warning_about(std::string_view kind, std::string_view subject) {
  for (const auto& each : noted_warnings())
    if (each.kind == kind && each.subject == subject)
      return each.message;
  return {};
}

} // namespace towpath::test
