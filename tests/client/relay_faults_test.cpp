#include <support/peer_process.hpp>
#include <support/stalled_memory.hpp>

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/transports/forwarding_transport.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

namespace towpath::test {
namespace {

std::size_t long_transfer() {
  return (variant() == "rdma" ? 8 : 64) * one_mib;
}

/// Has `peer` stop itself in the middle of a put, which takes another try if it was too quick.
relay_operation put_to_a_stopped_peer(relay& sender, const peer_process& peer, numbers& source,
                                      const put_options& options = {}) {
  for (;;) {
    auto put = sender.put_async({source.view()}, options);
    peer.tell(put.metadata().serialize());
    peer.await_stop();
    // A staged put ends as soon as it is copied, so only its credit shows that it is still read.
    std::this_thread::sleep_for(200ms);
    if (options.stage ? sender.stats().used_bytes != 0 : !put.wait_for(relay_step::ended, 0ms))
      return put;
    peer.thaw();
    peer.hear();
  }
}

/// Shared memory that has a name outlives a killed process. A listing of /dev/shm would not tell
/// whose it is.
bool maps_named_memory(pid_t process) {
  std::ifstream maps{"/proc/" + std::to_string(process) + "/maps"};
  BOOST_REQUIRE(maps.is_open());
  for (std::string line; std::getline(maps, line);)
    if (line.find(" /dev/shm/") != std::string::npos && !line.ends_with("(deleted)"))
      return true;
  return false;
}

void overwrite_the_pool(relay& sender) {
  const auto size = static_cast<std::int64_t>(sender.stats().pool_bytes);
  auto allocation = sender.allocate_async(dtype::u8, {size}, 20s);
  must(allocation.wait_for_completion());
  const auto whole = allocation.completion().take_tensors();
  std::memset(whole.views[0].data, 0xff, whole.views[0].bytes());
}

boost::test_tools::assertion_result can_stall_memory(boost::unit_test::test_unit_id) {
  boost::test_tools::assertion_result possible =
      stalled_memory::is_possible() && variant() != "rdma";
  possible.message() << "this needs userfaultfd, and a transport that pins no pages";
  return possible;
}

/// Its pulls take a thread, and those of `hanging_bytes` keep it until they are stopped.
struct hanging_transport final : forwarding_transport {
  static constexpr std::size_t hanging_bytes = 40 << 10;
  static inline std::atomic<int> hanging{0};

  explicit hanging_transport(std::shared_ptr<transport> tcp)
      : forwarding_transport("hanging", std::move(tcp)) {}

  status pull(channel_id channel, const pull_request& request,
              const std::function<bool()>& stopped) override {
    if (request.range.size() == hanging_bytes) {
      ++hanging;
      while (!stopped())
        std::this_thread::sleep_for(10ms);
    }
    return inner().pull(channel, request, stopped);
  }
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(relay_faults_test, two_stages)

BOOST_AUTO_TEST_CASE(aborted_and_finished_puts_leave_no_credit_and_no_descriptor) {
  BOOST_REQUIRE(hands_over(one_mib) && hands_over(4096));
  const auto descriptors = count_entries("/proc/self/fd");
  numbers source{one_mib, 1};
  for (int round = 0; round < rounds(10'000); ++round) {
    const auto put = sender->put_async({source.view()}, {.request_id = "r"});
    sender->cleanup("r");
    BOOST_REQUIRE(round % 10 != 0 || hands_over(round % 100 == 0 ? 40'000 : 64));
  }
  BOOST_CHECK(all_credit_is_back());
  BOOST_CHECK(eventually([descriptors] { return count_entries("/proc/self/fd") <= descriptors; }));
}

BOOST_AUTO_TEST_CASE(a_cancel_that_races_with_completion_has_one_outcome_and_no_wrong_byte) {
  BOOST_REQUIRE(hands_over(one_mib));
  const numbers expected{one_mib, 1};
  for (int round = 0; round < rounds(200); ++round) {
    auto source = std::make_unique<numbers>(expected);
    numbers got{one_mib};
    std::atomic<int> endings{0};
    auto put = sender->put_async({source->view()}, {});
    put.completion().when(relay_step::ended, [&endings] { ++endings; });
    auto get = receiver->get_async(put.metadata(), {got.view()}, {});
    std::this_thread::sleep_for(round % 40 * (variant() == "rdma" ? 10ms : 30us));
    (round % 2 == 0 ? put : get).cancel();
    if (round % 2 != 0 && !get.wait_for_completion())
      put.cancel();
    const bool sent = bool{put.wait_for_completion()};
    // The source is the caller's again, to overwrite. RDMA then deregisters it too.
    std::ranges::fill(source->values, 0);
    const auto received = get.wait_for_completion();
    BOOST_REQUIRE(received ? sent && got == expected
                           : received.error().code == errc::cancelled ||
                                 received.error().code == errc::stale_handle);
    BOOST_REQUIRE(eventually([&endings] { return endings == 1; }));
  }
  BOOST_CHECK(all_credit_is_back() && hands_over(one_mib));
}

BOOST_AUTO_TEST_CASE(a_killed_receiver_fails_the_put_and_a_frozen_one_holds_only_its_own) {
  sender = stage(true, {.credits = 80});
  numbers source{long_transfer(), 1};
  peer_process peer{long_transfer()};
  auto put = put_to_a_stopped_peer(*sender, peer, source);
  BOOST_CHECK(hands_over(one_mib));
  BOOST_CHECK(!maps_named_memory(peer.pid()) && !maps_named_memory(::getpid()));
  peer.kill();
  BOOST_CHECK(fails(put.wait_for_completion(), errc::peer_lost));
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(a_receiver_that_resumes_after_its_put_has_ended_fails) {
  sender = stage(true, {.credits = 80});
  auto source = std::make_unique<numbers>(long_transfer(), 1);
  const peer_process peer{long_transfer()};
  BOOST_CHECK(fails(put_to_a_stopped_peer(*sender, peer, *source).wait_for_completion(20ms),
                    errc::timeout, "still reading"));
  BOOST_CHECK(all_credit_is_back());
  source = nullptr;
  peer.thaw();
  BOOST_CHECK_EQUAL(peer.hear(), "failed");
}

BOOST_AUTO_TEST_CASE(a_get_that_timed_out_is_not_written_when_its_sender_resumes_or_dies) {
  peer_process peer{long_transfer()};
  numbers got{long_transfer()};
  must(receiver->get_async(peer.put(), {got.view()}, {}).wait_for_completion());
  for (const bool dies : {false, true}) {
    const auto metadata = peer.put();
    const std::atomic_ref first{got.values.front() = 0};
    auto get = receiver->get_async(metadata, {got.view()}, {});
    while (first == 0)
      std::this_thread::yield();
    peer.freeze();
    if (dies)
      peer.kill();
    // It succeeds only if it was complete before the signal.
    if (const auto outcome = get.wait_for_completion(dies ? 30s : 50ms); !outcome)
      BOOST_CHECK(dies ? outcome.error().code == errc::peer_lost ||
                             outcome.error().code == errc::unreachable
                       : outcome.error().code == errc::timeout);
    else
      BOOST_CHECK(got == numbers(long_transfer(), 1));
    std::ranges::fill(got.values, 0);
    if (!dies)
      peer.thaw();
    std::this_thread::sleep_for(200ms);
    BOOST_CHECK(got == numbers{long_transfer()});
  }
}

BOOST_AUTO_TEST_CASE(many_gets_from_a_frozen_sender_take_no_threads_and_delay_no_other_get,
                     *boost::unit_test::precondition([](auto) {
                       return variant() == "tcp" || variant() == "tls";
                     })) {
  peer_process peer{long_transfer()};
  std::vector<numbers> got(60, numbers{long_transfer() / 32});
  must(receiver->get_async(peer.put("put_small"), {got[0].view()}, {}).wait_for_completion());
  BOOST_REQUIRE(hands_over(one_mib));
  const auto threads = count_entries("/proc/self/task");
  std::vector<relay_metadata> puts;
  while (puts.size() < got.size())
    puts.push_back(peer.put("put_small"));
  // The sender reads all the requests at once when it resumes, and so grants them together.
  peer.freeze();
  const std::atomic_ref first{got[0].values.front() = 0};
  std::vector<relay_operation> gets;
  gets.reserve(got.size());
  for (auto& each : got)
    gets.push_back(receiver->get_async(puts[gets.size()], {each.view()}, {}));
  peer.thaw();
  while (first == 0)
    std::this_thread::yield();
  peer.freeze();
  BOOST_CHECK(hands_over(one_mib));
  BOOST_CHECK_LE(count_entries("/proc/self/task"), threads);
  peer.thaw();
  for (auto& each : gets)
    must(each.wait_for_completion());
  BOOST_CHECK_EQUAL(std::ranges::count(got, numbers{long_transfer() / 32, 1}), 60);
}

BOOST_AUTO_TEST_CASE(many_silent_senders_delay_no_connection_to_another) {
  auto metadata = sender->put_async({}, {}).metadata();
  std::vector<unique_fd> silent;
  std::vector<relay_operation> gets;
  while (gets.size() < 40) {
    const auto& listener = silent.emplace_back(must(tcp_listen({"127.0.0.1", 0})));
    metadata.address = local_address(listener.get()).to_string();
    gets.push_back(receiver->get_async(metadata, {}, {}));
  }
  // A connection is given up after five seconds, so all forty are under way together.
  BOOST_CHECK(std::ranges::all_of(silent, [deadline = steady_clock::now() + 4s](const auto& each) {
    return wait_ready(each.get(), false, deadline);
  }));
  BOOST_CHECK(hands_over(4096));
}

BOOST_AUTO_TEST_CASE(senders_that_hang_on_all_shared_threads_leave_one_for_each_other_sender,
                     *boost::unit_test::precondition([](auto) { return variant() == "tcp"; })) {
  must(register_transport(
      "hanging", [](const transport_config& config) -> result<std::shared_ptr<transport>> {
        return std::make_shared<hanging_transport>(must(make_transport("tcp", config)));
      }));
  const relay_options options{.slot_size_mb = 1, .credentials = test_credentials()};
  numbers source{hanging_transport::hanging_bytes, 1};
  std::vector got(6 * std::size_t{16}, source);
  std::vector<std::unique_ptr<relay>> hung;
  std::vector<relay_operation> stuck;
  receiver = must(create_relay("hanging", options));
  for (std::size_t index = 0; index < got.size(); ++index) {
    if (index % 16 == 0)
      hung.push_back(must(create_relay("hanging", options)));
    stuck.push_back(hung.back()->put_async({source.view()}, {.timeout = 5min}));
    stuck.push_back(
        receiver->get_async(stuck.back().metadata(), {got[index].view()}, {.timeout = 5min}));
  }
  BOOST_REQUIRE(eventually([] { return hanging_transport::hanging >= 64; }));
  sender = must(create_relay("hanging", options));
  BOOST_CHECK(hands_over(one_mib));
  BOOST_CHECK_LE(hanging_transport::hanging, 64 + 5);
}

BOOST_AUTO_TEST_CASE(a_ranks_replacement_gets_all_puts_when_the_frozen_one_is_killed) {
  sender = stage(true, {.credits = 160, .world_size = 4});
  numbers large{long_transfer(), 1};
  peer_process frozen{long_transfer()};
  auto begun = put_to_a_stopped_peer(*sender, frozen, large, {.dst_ranks = {0}});
  numbers small{4096, 1};
  std::vector<relay_operation> queued;
  while (queued.size() < 20)
    queued.push_back(sender->put_async({small.view()}, {.dst_ranks = {0}}));
  receiver = stage(false, {.rank = 0});
  numbers got{long_transfer()};
  must(get(begun, got));
  BOOST_CHECK(got == large && begun.wait_for_completion());
  frozen.kill();
  BOOST_CHECK(!queued.front().wait_for(relay_step::ended, 200ms));
  for (auto& each : queued) {
    numbers one{4096};
    must(get(each, one));
    BOOST_CHECK(one == small && each.wait_for_completion());
  }
}

BOOST_AUTO_TEST_CASE(puts_that_a_rank_does_not_take_leave_the_pool_to_the_others) {
  numbers source{one_mib, 1};
  std::vector<relay_operation> stuck;
  while (stuck.size() < 12)
    stuck.push_back(sender->put_async({source.view()}, {.dst_ranks = {2}, .timeout = 5min}));
  numbers whole{4 * one_mib, 7};
  for (const bool staged : {false, true}) {
    numbers got{4 * one_mib};
    auto put = sender->put_async({whole.view()}, {.dst_ranks = {1}, .stage = staged});
    must(get(put, got));
    BOOST_CHECK(got == whole && put.wait_for_completion());
  }
  BOOST_CHECK(stuck[3].wait_for(relay_step::admitted, 0ms));
  BOOST_CHECK(fails(stuck[4].wait_for_completion(50ms), errc::timeout, "for the same ranks"));
  stuck.erase(stuck.begin() + 4);
  // A receiver that has the sender stage makes the first puts take their credit back.
  receiver = stage(false, {.rank = 2});
  for (auto& each : stuck) {
    numbers got{one_mib};
    must(get(each, got));
    BOOST_CHECK(got == source && each.wait_for_completion());
  }
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(staged_copies_that_a_rank_does_not_take_make_room_and_can_still_be_received) {
  std::vector<relay_metadata> stuck;
  for (std::uint32_t seed = 1; seed <= 4; ++seed) {
    numbers source{one_mib, seed};
    auto put = sender->put_async({source.view()}, {.dst_ranks = {2}, .stage = true});
    must(put.wait_for_completion());
    stuck.push_back(put.metadata());
  }
  overwrite_the_pool(*sender);
  BOOST_CHECK(hands_over(4 * one_mib));
  receiver = stage(false, {.rank = 2});
  for (std::uint32_t seed = 1; const auto& each : stuck) {
    numbers got{one_mib};
    must(receiver->get_async(each, {got.view()}, {}).wait_for_completion());
    BOOST_CHECK(got == numbers(one_mib, seed++));
  }
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(a_rank_that_freezes_in_mid_get_gives_up_the_pool_and_resumes_right) {
  sender = stage(true, {.credits = static_cast<std::uint32_t>(long_transfer() / one_mib)});
  const peer_process peer{long_transfer()};
  for (const bool staged : {false, true}) {
    numbers source{long_transfer(), staged ? 7U : 1U};
    auto stuck = put_to_a_stopped_peer(*sender, peer, source, {.dst_ranks = {0}, .stage = staged});
    overwrite_the_pool(*sender);
    peer.thaw();
    BOOST_CHECK_EQUAL(peer.hear(), "ok");
    BOOST_CHECK(stuck.wait_for_completion() && all_credit_is_back());
  }
  BOOST_CHECK_EQUAL(std::ranges::count(noted_warnings(), "silent_receiver", &warning::kind), 1);
}

BOOST_AUTO_TEST_CASE(a_put_for_any_receiver_gives_up_the_pool_if_one_freezes_reading_it_in_place,
                     *boost::unit_test::precondition([](auto) {
                       return !two_stages::shares_memory();
                     })) {
  const peer_process peer{long_transfer()};
  numbers source{long_transfer(), 1};
  auto stuck = put_to_a_stopped_peer(*sender, peer, source);
  overwrite_the_pool(*sender);
  peer.thaw();
  BOOST_CHECK_EQUAL(peer.hear(), "ok");
  BOOST_CHECK(stuck.wait_for_completion() && all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(a_rank_that_is_only_slow_keeps_what_it_is_reading,
                     *boost::unit_test::precondition(can_stall_memory)) {
  stalled_memory destination{4 * one_mib};
  numbers source{4 * one_mib, 1};
  auto put = sender->put_async({source.view()}, {.dst_ranks = {1}, .stage = true});
  must(put.wait_for_completion());
  auto slow = receiver->get_async(put.metadata(), {destination.view()}, {});
  BOOST_CHECK(!slow.wait_for(relay_step::ended, 500ms));
  BOOST_CHECK(
      fails(sender->allocate_async(dtype::u8, {1}, 2500ms).wait_for_completion(), errc::timeout));
  destination.resume();
  must(slow.wait_for_completion());
  BOOST_CHECK(std::memcmp(destination.view().data, source.values.data(), 4 * one_mib) == 0);
}

BOOST_AUTO_TEST_CASE(a_put_for_any_receiver_does_not_wait_for_a_rank_that_takes_nothing) {
  numbers source{4 * one_mib, 1};
  const auto stuck = sender->put_async({source.view()}, {.dst_ranks = {2}, .timeout = 5min});
  BOOST_CHECK(hands_over(one_mib));
}

BOOST_AUTO_TEST_CASE(a_source_whose_pages_stall_holds_up_nothing_and_ends_by_its_deadline,
                     *boost::unit_test::precondition(can_stall_memory)) {
  BOOST_REQUIRE(hands_over(one_mib));
  for (const std::size_t size : {std::size_t{4096}, one_mib}) {
    for (const bool staged : {false, true}) {
      stalled_memory source{size};
      numbers got{size, 1};
      auto put = sender->put_async({source.view()}, {.stage = staged});
      auto stalled = receiver->get_async(put.metadata(), {got.view()}, {});
      BOOST_CHECK(hands_over(one_mib) && hands_over(4096));
      BOOST_CHECK(fails(sender->put_async({source.view()}, {}).wait_for_completion(20ms),
                        errc::timeout, "its pages have not come in"));
      source.resume();
      BOOST_CHECK(stalled.wait_for_completion() && got == numbers{size});
    }
  }
  const stalled_memory source{one_mib};
  const auto put = sender->put_async({source.view()}, {});
  sender->close({});
}

BOOST_AUTO_TEST_CASE(a_destination_whose_pages_stall_holds_up_no_other_get,
                     *boost::unit_test::precondition(can_stall_memory)) {
  BOOST_REQUIRE(hands_over(one_mib));
  for (const std::size_t size : {std::size_t{4096}, one_mib}) {
    stalled_memory destination{size};
    numbers source{size, 1};
    const auto put = sender->put_async({source.view()}, {});
    auto stalled = receiver->get_async(put.metadata(), {destination.view()}, {});
    BOOST_CHECK(!stalled.wait_for(relay_step::ended, 50ms) && hands_over(one_mib));
    destination.resume();
    must(stalled.wait_for_completion());
    BOOST_CHECK(std::memcmp(destination.view().data, source.values.data(), size) == 0);
  }
}

BOOST_AUTO_TEST_CASE(many_gets_at_once_wait_their_turn) {
  numbers source{40'000, 1};
  std::vector<numbers> got(rounds(600), numbers{40'000});
  std::vector<relay_operation> operations;
  for (auto& each : got) {
    const auto metadata =
        operations.emplace_back(sender->put_async({source.view()}, {})).metadata();
    operations.push_back(receiver->get_async(metadata, {each.view()}, {}));
  }
  for (auto& each : operations)
    must(each.wait_for_completion());
  BOOST_CHECK_EQUAL(std::ranges::count(got, source), std::ssize(got));
}

BOOST_AUTO_TEST_CASE(old_metadata_is_stale_after_a_restart_at_the_same_address) {
  numbers got{64};
  BOOST_REQUIRE(hands_over(64));
  const auto old = sender->put_async({got.view()}, {});
  sender = nullptr;
  BOOST_REQUIRE(eventually([&] { return !receiver->explain(old.metadata()); }));
  sender = stage(true, {.listen = old.metadata().address});
  BOOST_CHECK(fails(get(old, got), errc::stale_handle, "earlier run"));
  BOOST_CHECK(hands_over(one_mib));
}

BOOST_AUTO_TEST_CASE(an_address_that_refuses_or_stays_silent_is_named) {
  numbers got{64};
  const closed_port refusing;
  sender = stage(true, {.advertise = refusing.address});
  BOOST_CHECK(
      fails(get(sender->put_async({got.view()}, {}), got), errc::unreachable, refusing.address));
  const auto silent = must(tcp_listen({"127.0.0.1", 0}));
  sender = stage(true, {.advertise = local_address(silent.get()).to_string()});
  const auto put = sender->put_async({got.view()}, {});
  BOOST_CHECK(
      fails(receiver->get_async(put.metadata(), {got.view()}, {}).wait_for_completion(100ms),
            errc::timeout, put.metadata().address));
}

BOOST_AUTO_TEST_CASE(other_credentials_get_nothing) {
  numbers got{64};
  receiver = make_relay(variant(), false,
                        {.slot_size_mb = 1, .credentials = test_credentials() + "/other"});
  BOOST_CHECK(fails(get(sender->put_async({got.view()}, {}), got), errc::unauthenticated));
}

BOOST_AUTO_TEST_CASE(a_tensor_above_2_gib_arrives) {
  constexpr std::int64_t size = (std::int64_t{2} << 30) + 4096;
  if (variant() == "tls" || variant() == "ipv6" || !check_memory(3 * size, "")) {
    std::printf(
        "SKIPPED a_tensor_above_2_gib_arrives on %s: it needs 6 GiB, and runs once a transport\n",
        variant().c_str());
    return;
  }
  sender = stage(true, {.credits = variant() == "staged" ? 2049U : 4U});
  const auto source = must(mapping::anonymous(size));
  const auto got = must(mapping::anonymous(size));
  ::madvise(got.data(), size, MADV_HUGEPAGE);
  for (const auto at : {std::int64_t{0}, size - 4097, size - 1})
    source.data()[at] = std::byte{7};
  auto put = sender->put_async({tensor_view::contiguous(source.data(), dtype::u8, {size})},
                               {.timeout = 5min});
  must(receiver
           ->get_async(put.metadata(), {tensor_view::contiguous(got.data(), dtype::u8, {size})}, {})
           .wait_for_completion(5min));
  BOOST_CHECK(std::memcmp(got.data(), source.data(), size) == 0);
}

// Last, because it leaves the guest's link down.
BOOST_AUTO_TEST_CASE(a_dead_rdma_link_fails_over_to_tcp,
                     *boost::unit_test::precondition([](auto) { return variant() == "rdma"; })) {
  BOOST_REQUIRE(hands_over(one_mib));
  const auto metadata = sender->put_async({}, {}).metadata();
  BOOST_CHECK_EQUAL(must(receiver->explain(metadata)).transport, "rdma");
  auto latecomer = stage(false);
  ::waitpid(spawn({"/bin/ip", "link", "set", "veth0", "down"}), nullptr, 0);
  BOOST_CHECK(hands_over(one_mib));
  BOOST_CHECK_EQUAL(must(receiver->explain(metadata)).transport, "tcp");
  receiver = std::move(latecomer);
  BOOST_CHECK(hands_over(one_mib));
  BOOST_CHECK(must(receiver->explain(metadata))
                  .reasons.at(0)
                  .starts_with("rdma: 3 tries to connect failed"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
