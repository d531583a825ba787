// CUDA IPC and NCCL between two processes, on a real GPU: within one process both would stage.
// A large tensor does not fit the sender's pool, so only the direct path can have carried it.
// Without a GPU the same cases run over shm, which reads the sender's ordinary memory in place.

#include <support/gpu_numbers.hpp>
#include <support/peer_process.hpp>

namespace towpath::test {
namespace {

// NCCL sends it in two pieces.
constexpr std::size_t large = 40 * one_mib;

struct two_processes : with_gpu {
  status get(const relay_metadata& offer, const tensor_view& into,
             duration timeout = default_timeout) const {
    return receiver->get_async(offer, {into}, {.timeout = timeout}).wait_for_completion();
  }

  void check_arrives(const relay_metadata& offer, std::uint32_t first, bool on_gpu = true) const {
    const auto size = static_cast<std::size_t>(4 * offer.tensors[0].shape[0]);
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
  peer_process sender{large, "gpu_peer"};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_process_test, two_processes)

BOOST_AUTO_TEST_CASE(the_direct_path_carries_tensors_in_any_order_to_either_device) {
  check_arrives(sender.put("1"), 1);
  // Puts that are open together have to fit the pool.
  const std::array offers{sender.put("2 1000000"), sender.put("3 1000000")};
  check_arrives(offers[1], 3);
  check_arrives(offers[0], 2);
  // A channel that has fallen back to staging keeps to it, and this would then fail.
  check_arrives(sender.put("4"), 4, false);
  BOOST_TEST(free_tensors() == "4");
}

BOOST_AUTO_TEST_CASE(staging_cannot_carry_a_large_tensor) {
  gpu_numbers source{*way, large};
  BOOST_CHECK(fails(receiver->put_async({source.view()}, {.stage = true}).wait_for_completion(),
                    errc::out_of_memory, "does not fit the relay's pool"));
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
  gpu_numbers got{*way, large};
  const auto outcome = get(offer, got.view(), 300ms);
  // A put in the CPU's memory may have reached its slot, and then needs no word from its sender.
  BOOST_CHECK(outcome ? variant() == "shm" && got.fetched() == numbers(large, 2)
                      : outcome.error().code == errc::timeout);
  sender.thaw();
  BOOST_TEST(free_tensors() == (outcome ? "2" : "1"));
  check_arrives(sender.put("3"), 3);
}

BOOST_AUTO_TEST_CASE(a_killed_sender_fails_its_get_and_leaves_the_gpu_usable) {
  check_arrives(sender.put("1"), 1);
  const auto offer = sender.put("2");
  sender.kill();
  gpu_numbers got{*way, large};
  const auto outcome = get(offer, got.view());
  BOOST_CHECK(fails(outcome, errc::peer_lost) || fails(outcome, errc::unreachable));
  const peer_process next{large, "gpu_peer"};
  check_arrives(next.put("3"), 3);
}

BOOST_AUTO_TEST_CASE(a_tensor_is_kept_for_a_frozen_receiver_until_that_is_killed) {
  // The two change roles.
  auto& peer = sender;
  auto source = std::make_shared<gpu_numbers>(*way, large, 1);
  const std::weak_ptr kept = source;
  auto put =
      receiver->put_async({gpus ? source->here.view() : source->view()}, {.keep_alive = source});
  source = nullptr;
  peer.tell("get " + put.metadata().serialize());
  BOOST_TEST(peer.hear() == std::to_string(large / 4));
  peer.freeze();
  must(put.wait_for_completion());
  if (variant() == "cuda") {
    // The sender has recalled the memory by then.
    std::this_thread::sleep_for(2500ms);
    BOOST_CHECK(!kept.expired());
  }
  peer.kill();
  BOOST_CHECK(eventually([&kept] { return kept.expired(); }));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
