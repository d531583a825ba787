#include <support/checks.hpp>

#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/limits.hpp>
#include <towpath/testing/random_checkpoint.hpp>

namespace towpath::test {
namespace {

using namespace detail::experts;

constexpr std::uint32_t hidden = 32;
const client_id ann{0, channel_id{1}};
const client_id bob{1, channel_id{1}};

struct host {
  host() {
    state.add(weights);
    state.on_opened(ann);
    state.on_opened(bob);
    state.take_outgoing();
  }

  byte_buffer request(std::uint32_t expert = 0, std::uint32_t rows = 1,
                      std::uint32_t timeout_ms = 1000) const {
    const auto found = weights.find({0, expert});
    return encode(forward_request{dtype::f32, 0, hidden, timeout_ms,
                                  found == weights.end() ? 0 : found->second->fingerprint * rows,
                                  std::vector<std::uint32_t>(rows),
                                  std::vector<std::uint32_t>(rows, expert)},
                  hidden * sizeof(float));
  }

  void send(client_id from, byte_buffer payload) {
    state.on_frame(from, {frame_kind::request, ++calls, std::move(payload)}, now);
  }

  void compute(const std::shared_ptr<host_state::batch>& batch) {
    BOOST_REQUIRE(batch);
    batch->compute(cores);
    state.on_computed(*batch, now);
  }

  /// The outcome of the one reply that is waiting.
  status reply_to(client_id client) {
    auto sent = state.take_outgoing();
    std::erase_if(sent, [](const auto& each) { return each.content.kind != frame_kind::reply; });
    BOOST_REQUIRE(sent.size() == 1 && sent[0].client == client);
    const auto rows = decode_reply(sent[0].content.payload).rows;
    return rows ? status{} : rows.error();
  }

  std::shared_ptr<checkpoint> source = must(checkpoint::open(random_checkpoint({1, 2, hidden, 8})));
  expert_map weights{{{0, 0}, must(source->load({0, 0}))}};
  host_state state{{"m", 1, hidden, 2, {0}}, "plain", {"shm", "tcp"}};
  engine cores{source->shape(), reference_kernel, 1};
  time_point now;
  std::uint64_t calls = 0;
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(host_test, host)

BOOST_AUTO_TEST_CASE(calls_that_arrive_during_a_batch_share_the_next) {
  send(ann, request());
  const auto first = state.take_batch(now);
  send(ann, request());
  send(bob, request(0, 3));
  BOOST_CHECK(!state.take_batch(now));
  compute(first);
  must(reply_to(ann));
  compute(state.take_batch(now));
  BOOST_TEST(state.take_outgoing().size() == 2);
  BOOST_TEST(state.stats().counters.batches == 2);
  BOOST_TEST(state.stats().counters.rows == 5);
  BOOST_TEST(state.stats().queued_bytes == 0);
}

BOOST_AUTO_TEST_CASE(work_past_its_deadline_is_dropped) {
  send(ann, request(0, 1, 5));
  BOOST_CHECK(!state.take_batch(now + 6ms));
  BOOST_TEST(fails(reply_to(ann), errc::timeout));
  BOOST_TEST(state.stats().counters.expired_calls == 1);
}

BOOST_AUTO_TEST_CASE(the_queue_is_bounded_in_calls_and_in_bytes) {
  for (const std::uint32_t rows : {1, 8'192}) {
    while (state.take_outgoing().empty())
      send(ann, request(0, rows));
    send(bob, request(0, rows));
    BOOST_TEST(fails(reply_to(bob), errc::overloaded, "queue is full"));
    BOOST_TEST(state.stats().queued_calls <= 1024);
    BOOST_TEST(state.stats().queued_bytes <= 40 * mib);
    state.on_closed(ann);
    BOOST_TEST(state.stats().queued_bytes == 0);
  }
}

BOOST_AUTO_TEST_CASE(a_withdrawn_call_is_answered_and_not_computed) {
  send(ann, request());
  state.on_frame(bob, {frame_kind::notice, calls}, now);
  BOOST_TEST(state.stats().queued_calls == 1);
  state.on_frame(ann, {frame_kind::notice, calls}, now);
  BOOST_TEST(fails(reply_to(ann), errc::cancelled));
  BOOST_CHECK(!state.take_batch(now));
}

BOOST_AUTO_TEST_CASE(unloading_spares_calls_that_were_taken) {
  send(ann, request());
  const auto again = request();
  weights.clear();
  BOOST_TEST(state.remove(std::vector<expert_id>{{0, 0}, {0, 1}}) == 1);
  compute(state.take_batch(now));
  must(reply_to(ann));
  send(ann, again);
  BOOST_TEST(fails(reply_to(ann), errc::not_found, "expert 0 of layer 0"));
}

BOOST_AUTO_TEST_CASE(a_bad_frame_is_an_error_for_its_sender_alone) {
  send(ann, request());
  const auto good = request(0, 2);
  for (std::size_t size = 0; size < good.size(); ++size) {
    send(bob, {good.begin(), good.begin() + static_cast<std::ptrdiff_t>(size)});
    BOOST_TEST(fails(reply_to(bob), errc::protocol, "malformed"));
  }
  auto newer = good;
  newer[0] = std::byte{2};
  send(bob, newer);
  BOOST_TEST(fails(reply_to(bob), errc::protocol, "versions 2 and 1"));
  send(bob, encode(forward_request{dtype::f32, 0, hidden + 1, 9, 0, {0}, {0}}, 4 * (hidden + 1)));
  BOOST_TEST(fails(reply_to(bob), errc::invalid_argument, "hidden size is 33"));
  send(bob, encode(forward_request{dtype::f32, 0, hidden, 9, 0, {1}, {0}}, 4 * hidden));
  BOOST_TEST(fails(reply_to(bob), errc::protocol));
  send(bob, encode(forward_request{dtype::f32, 0, hidden, 9, 7, {0}, {0}}, 4 * hidden));
  BOOST_TEST(fails(reply_to(bob), errc::stale_handle, "other weights"));
  send(bob, request(UINT32_MAX));
  BOOST_TEST(fails(reply_to(bob), errc::not_found));
  send(bob, request(0, max_rows(hidden, 4) + 1));
  BOOST_TEST(fails(reply_to(bob), errc::invalid_argument, "the limit"));
  compute(state.take_batch(now));
  must(reply_to(ann));
}

BOOST_AUTO_TEST_CASE(a_name_that_is_not_utf8_travels_as_it_is) {
  const catalogue sent{{"\xff\xfe\n", 1, hidden, 2, {0}}, "plain", {{{0, 1}, 5}}};
  BOOST_TEST(must(decode_catalogue(encode(sent))).model.name == sent.model.name);
  auto beyond = sent;
  beyond.experts[0].id.index = 2;
  BOOST_TEST(fails(decode_catalogue(encode(beyond)), errc::protocol));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
