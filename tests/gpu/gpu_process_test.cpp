// CUDA IPC and NCCL between two processes, on a real GPU: within one process both would stage.
// Every tensor is larger than the sender's pool, so only the direct path can have carried it.

#include <support/gpu_numbers.hpp>
#include <support/peer_process.hpp>

namespace towpath::test {
namespace {

// NCCL sends it in two pieces.
constexpr std::size_t size = 40 * one_mib;

/// The double's memory belongs to one process.
boost::test_tools::assertion_result has_real_gpu(boost::unit_test::test_unit_id) {
  return wants_real_gpu();
}

struct two_processes : with_gpu {
  status get(const relay_metadata& offer, const tensor_view& into,
             duration timeout = default_timeout) const {
    return receiver->get_async(offer, {into}, {.timeout = timeout}).wait_for_completion();
  }

  void check_arrives(const relay_metadata& offer, std::uint32_t first, bool on_gpu = true) const {
    gpu_numbers got{*way, size};
    must(get(offer, on_gpu ? got.view() : got.here.view()));
    BOOST_CHECK((on_gpu ? got.fetched() : got.here) == numbers(size, first));
    const auto path = must(receiver->explain(offer));
    BOOST_TEST(path.transport == variant());
    BOOST_TEST(path.reasons == std::vector<std::string>{}, boost::test_tools::per_element());
  }

  std::string free_tensors() const {
    sender.tell("free");
    return sender.hear();
  }

  std::unique_ptr<relay> receiver = make_lone_relay(variant(), false, test_credentials());
  peer_process sender{size, "gpu_peer"};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_process_test, two_processes,
                         *boost::unit_test::precondition(has_real_gpu))

BOOST_AUTO_TEST_CASE(the_direct_path_carries_tensors_in_any_order_to_either_device) {
  const std::array offers{sender.put("1"), sender.put("2"), sender.put("3")};
  check_arrives(offers[2], 3);
  check_arrives(offers[0], 1, false);
  check_arrives(offers[1], 2);
  BOOST_TEST(free_tensors() == "3");
}

BOOST_AUTO_TEST_CASE(staging_could_not_have_carried_them) {
  gpu_numbers source{*way, size};
  BOOST_CHECK(!receiver->put_async({source.view()}, {.stage = true}).wait_for_admission());
}

BOOST_AUTO_TEST_CASE(memory_that_is_freed_and_allocated_again_gives_its_new_bytes) {
  for (std::uint32_t round = 1; round <= 4; ++round) {
    check_arrives(sender.put(std::to_string(round)), round);
    BOOST_TEST(free_tensors() == "1");
  }
}

BOOST_AUTO_TEST_CASE(a_frozen_sender_costs_a_get_its_deadline_and_no_more) {
  check_arrives(sender.put("1"), 1);
  const auto offer = sender.put("2");
  sender.freeze();
  gpu_numbers got{*way, size};
  BOOST_CHECK(fails(get(offer, got.view(), 300ms), errc::timeout));
  sender.thaw();
  check_arrives(sender.put("3"), 3);
}

BOOST_AUTO_TEST_CASE(a_killed_sender_fails_its_get_and_leaves_the_gpu_usable) {
  check_arrives(sender.put("1"), 1);
  const auto offer = sender.put("2");
  sender.kill();
  gpu_numbers got{*way, size};
  BOOST_CHECK(fails(get(offer, got.view()), errc::peer_lost));
  const peer_process next{size, "gpu_peer"};
  check_arrives(next.put("3"), 3);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
