// The mover transport, over a mover that can be made to hang. tests/engines has the real libraries.

#include <support/checks.hpp>
#include <support/gpus.hpp>

#include <towpath/core/units.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/mover_transport.hpp>

#include <algorithm>
#include <cstring>
#include <future>
#include <list>
#include <numeric>

namespace towpath::test {
namespace {

struct mover_record {
  std::atomic<bool> hangs{false};
  std::atomic<int> reads{0};
  std::atomic<int> drops{0};
  std::atomic<bool> closed{false};
};

/// Reads within this process. Only reads from peers whose names begin with "slow" hang.
class copying_mover final : public byte_mover {
public:
  copying_mover(std::string name, std::shared_ptr<mover_record> record)
      : name_(std::move(name)), record_(std::move(record)) {}

  ~copying_mover() override { record_->closed = true; }

  status register_memory(std::span<std::byte>) override { return {}; }
  result<std::string> describe() override { return name_; }
  void drop(const std::string&) override { ++record_->drops; }

  status read(const std::string& peer, std::uint64_t address, std::span<std::byte> into) override {
    ++record_->reads;
    eventually([&] { return !peer.starts_with("slow") || !record_->hangs; });
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::memcpy(into.data(), reinterpret_cast<const void*>(address), into.size());
    return {};
  }

private:
  std::string name_;
  std::shared_ptr<mover_record> record_;
};

struct event_counts final : transport_events {
  void on_opened(channel_id) override { ++opened; }
  void on_frame(channel_id, frame) override {}
  void on_closed(channel_id, const error&) override { ++closed; }

  std::atomic<int> opened{0};
  std::atomic<int> closed{0};
};

// Two whole pieces of a read and a part of a third.
constexpr std::int64_t words = (9 * mib + 4) / 4;
using word_list = std::vector<std::uint32_t>;

tensor_view view_of(void* data) {
  return tensor_view::contiguous(data, dtype::u32, {words});
}

struct stage {
  explicit stage(const std::string& name)
      : path(must(make_mover_transport("copy", std::make_unique<copying_mover>(name, record),
                                       {.listen = true, .exported = pool}, quarantined))) {
    std::iota(values.begin(), values.end(), 1U);
    std::memcpy(source.data, values.data(), source.bytes());
    path->start(events);
  }

  stage(const stage&) = delete;
  stage& operator=(const stage&) = delete;
  ~stage() { path->stop(); }

  channel_id connect(const stage& sender) const {
    const int before = events->opened;
    const auto channel = must(path->dial(must(sender.path->invite()).ticket));
    BOOST_REQUIRE(eventually([&] { return events->opened > before; }));
    return channel;
  }

  status pull(channel_id channel, const stage& sender, word_list& into,
              const std::function<bool()>& stopped = {}) const {
    return path->pull(channel,
                      {must(sender.path->expose({}, sender.source)).remote,
                       view_of(into.data()),
                       {0, sender.source.bytes()},
                       must(select_copy_kernels())},
                      stopped);
  }

  /// Gives up on a pull as soon as the mover has begun to read.
  status abandon_pull(channel_id channel, const stage& sender, word_list& into) const {
    const int before = record->reads;
    return pull(channel, sender, into, [&] { return record->reads > before; });
  }

  std::shared_ptr<mover_record> record = std::make_shared<mover_record>();
  std::shared_ptr<event_counts> events = std::make_shared<event_counts>();
  std::shared_ptr<std::atomic<std::uint64_t>> quarantined =
      std::make_shared<std::atomic<std::uint64_t>>(0);
  std::shared_ptr<arena> pool = must(arena::create(10 * mib, 1, incarnation{1}));
  tensor_view source = view_of(pool->bytes().data() + 256);
  word_list values = word_list(words);
  std::shared_ptr<transport> path;
};

struct two_stages : with_gpu {
  stage sender{"slow"};
  stage receiver{"receiver"};
  channel_id channel = receiver.connect(sender);
  word_list into = word_list(words);
};

BOOST_FIXTURE_TEST_SUITE(mover_test, two_stages)

BOOST_AUTO_TEST_CASE(it_reads_only_the_pool_and_asks_for_the_rest_to_be_staged) {
  must(receiver.pull(channel, sender, into));
  BOOST_CHECK(into == sender.values);
  BOOST_TEST(receiver.record->reads == 3);
  BOOST_TEST(fails(sender.path->expose({}, view_of(into.data())), errc::not_implemented));
  pull_request beyond{must(sender.path->expose({}, sender.source)).remote,
                      view_of(into.data()),
                      {0, sender.source.bytes()}};
  beyond.source.address = 2 * mib;
  BOOST_TEST(fails(receiver.path->pull(channel, beyond, {}), errc::protocol, "outside"));
}

BOOST_AUTO_TEST_CASE(tensors_that_lie_together_share_a_read) {
  const auto slice = [](void* data, std::int64_t first, std::int64_t count) {
    return tensor_view::contiguous(static_cast<std::uint32_t*>(data) + first, dtype::u32, {count});
  };
  const auto exposed = [&](std::int64_t first, std::int64_t count) {
    return must(sender.path->expose({}, slice(sender.source.data, first, count))).remote;
  };
  pull_request request{
      exposed(0, 3), slice(into.data(), 0, 3), {4, 12}, must(select_copy_kernels())};
  request.further = {{exposed(64, 2), slice(into.data(), 3, 2)},
                     {{}, slice(into.data(), 5, 0)},
                     {exposed(128, 1), slice(into.data(), 5, 1)},
                     {exposed(9, 1), slice(into.data(), 6, 1)}};
  must(receiver.path->pull(channel, request, {}));
  into.resize(8);
  BOOST_CHECK((into == word_list{0, 2, 3, 65, 66, 129, 10, 0}));
  BOOST_TEST(receiver.record->reads == 2);
}

BOOST_AUTO_TEST_CASE(a_destination_on_a_gpu_is_filled_through_the_cpu) {
  const gpu_mirror mirror{*way, into};
  pull_request request{must(sender.path->expose({}, sender.source)).remote,
                       mirror.of(view_of(into.data())),
                       {0, sender.source.bytes()},
                       must(select_copy_kernels())};
  must(request.gpu.add(request.destination));
  must(run_transfer(*receiver.path, channel, request));
  mirror.fetch();
  BOOST_CHECK(into == sender.values);
}

BOOST_AUTO_TEST_CASE(a_sender_that_hangs_holds_four_buffers_and_delays_no_other) {
  receiver.record->hangs = true;
  for (int turn = 0; turn < 4; ++turn)
    BOOST_TEST(fails(receiver.abandon_pull(channel, sender, into), errc::cancelled));
  BOOST_TEST(*receiver.quarantined == 16 * mib);
  word_list late(words);
  auto fifth = std::async(std::launch::async, [&] { return receiver.pull(channel, sender, late); });
  const stage other{"quick"};
  word_list prompt(words);
  must(receiver.pull(receiver.connect(other), other, prompt));
  BOOST_CHECK(prompt == other.values);
  BOOST_TEST(receiver.record->reads == 4 + 3);
  receiver.record->hangs = false;
  must(fifth.get());
  BOOST_CHECK(late == sender.values);
  BOOST_TEST(eventually([&] { return *receiver.quarantined == 0; }));
  BOOST_TEST(std::ranges::count(into, 0U) == words);
}

BOOST_AUTO_TEST_CASE(nine_senders_that_hang_leave_a_buffer_for_the_tenth) {
  receiver.record->hangs = true;
  std::list<stage> hung;
  std::vector<std::future<void>> pulls;
  for (int count = 0; count < 9; ++count) {
    const auto& each = hung.emplace_back("slow" + std::to_string(count));
    const auto link = receiver.connect(each);
    for (int turn = 0; turn < 4; ++turn)
      pulls.push_back(std::async(std::launch::async, [&, link] {
        word_list late(words);
        static_cast<void>(receiver.pull(link, each, late));
      }));
    BOOST_REQUIRE(
        eventually([&] { return receiver.record->reads >= (count == 0 ? 4 : 7 + count); }));
  }
  const stage other{"quick"};
  must(receiver.pull(receiver.connect(other), other, into));
  BOOST_CHECK(into == other.values);
  BOOST_TEST(receiver.record->reads == 15 + 3);
  receiver.record->hangs = false;
}

BOOST_AUTO_TEST_CASE(a_peer_is_dropped_after_its_last_channel_and_its_last_read) {
  const auto second = receiver.connect(sender);
  receiver.path->close(second, {errc::cancelled, "closed"});
  BOOST_REQUIRE(eventually([&] { return receiver.events->closed == 1; }));
  receiver.record->hangs = true;
  BOOST_TEST(fails(receiver.abandon_pull(channel, sender, into), errc::cancelled));
  receiver.path->close(channel, {errc::cancelled, "closed"});
  BOOST_REQUIRE(eventually([&] { return receiver.events->closed == 2; }));
  BOOST_TEST(receiver.record->drops == 0);
  receiver.record->hangs = false;
  BOOST_TEST(eventually([&] { return receiver.record->drops == 1; }));
  must(receiver.pull(receiver.connect(sender), sender, into));
  BOOST_CHECK(into == sender.values);
}

BOOST_AUTO_TEST_CASE(stopping_leaves_the_mover_open_until_its_reads_have_ended) {
  receiver.record->hangs = true;
  BOOST_TEST(fails(receiver.abandon_pull(channel, sender, into), errc::cancelled));
  receiver.path->stop();
  BOOST_TEST(!receiver.record->closed);
  receiver.record->hangs = false;
  BOOST_TEST(eventually([&] { return receiver.record->closed.load(); }));
  sender.path->stop();
  BOOST_TEST(sender.record->closed);
}

BOOST_AUTO_TEST_CASE(a_ticket_of_another_version_or_cut_short_is_refused) {
  auto ticket = must(sender.path->invite()).ticket;
  ticket.address.pop_back();
  BOOST_TEST(fails(receiver.path->dial(ticket), errc::protocol, "malformed"));
  ticket.address[0] = 3;
  BOOST_TEST(fails(receiver.path->dial(ticket), errc::protocol, "3 and 2"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace
} // namespace towpath::test
