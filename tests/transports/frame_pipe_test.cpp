#include <support/checks.hpp>

#include <towpath/core/os/mapping.hpp>
#include <towpath/transports/shm/frame_pipe.hpp>

#include <random>

namespace towpath::test {
namespace {

using shm::frame_pipe;

struct two_ends {
  mapping memory = must(mapping::anonymous(frame_pipe::shared_bytes));
  frame_pipe sender{memory.data(), frame_pipe::end::dialer};
  frame_pipe receiver{memory.data(), frame_pipe::end::inviter};
  std::mt19937_64 random{3};
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(frame_pipe_test, two_ends)

BOOST_AUTO_TEST_CASE(frames_of_any_size_arrive_whole_and_in_order) {
  std::deque<frame> expected;
  for (std::uint64_t call = 0; call < 500 || !expected.empty();) {
    if (call < 500 && random() % 3 == 0) {
      byte_buffer payload(random() % (random() % 10 == 0 ? 3 * frame_pipe::ring_bytes : 40));
      for (std::size_t at = 0; at < payload.size(); at += 1 + at / 16)
        payload[at] = static_cast<std::byte>(random());
      sender.push(expected.emplace_back(frame{frame_kind::request, call++, std::move(payload)}));
    }
    if (random() % 2 == 0)
      must(sender.flush());
    else if (const auto got = must(receiver.pop())) {
      BOOST_REQUIRE(got->call == expected.front().call && got->payload == expected.front().payload);
      expected.pop_front();
    }
  }
  BOOST_CHECK_EQUAL(sender.backlog(), 0U);
}

BOOST_AUTO_TEST_CASE(a_peer_is_woken_only_when_it_sleeps) {
  const auto send = [this](std::size_t size) {
    sender.push({frame_kind::notice, 0, byte_buffer(size)});
    must(sender.flush());
    return sender.take_wake_request();
  };
  BOOST_CHECK(!send(1));
  receiver.set_asleep(true);
  BOOST_CHECK(send(1));
  BOOST_CHECK(!send(2 * frame_pipe::ring_bytes));
  sender.set_asleep(true);
  BOOST_CHECK(must(receiver.pop()));
  BOOST_CHECK(receiver.take_wake_request());
}

BOOST_AUTO_TEST_CASE(a_peer_that_scribbles_gets_an_error_and_nothing_worse) {
  int errors = 0;
  for (int round = 0; round < 300; ++round) {
    two_ends fresh;
    fresh.sender.push({frame_kind::request, 1, byte_buffer(100)});
    must(fresh.sender.flush());
    // The positions, and the header of the frame.
    fresh.memory
        .data()[round % 2 == 0 ? random() % 6 * 128 + random() % 4
                               : frame_pipe::shared_bytes - frame_pipe::ring_bytes + random() % 8] =
        static_cast<std::byte>(random());
    fresh.receiver.push({frame_kind::reply, 1, byte_buffer(100)});
    const auto popped = fresh.receiver.pop();
    errors += popped && fresh.receiver.flush() ? 0 : 1;
    BOOST_REQUIRE(popped || popped.error().code == errc::protocol);
  }
  BOOST_CHECK_GT(errors, 50);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
