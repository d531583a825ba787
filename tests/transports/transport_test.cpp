#include <support/checks.hpp>

#include <towpath/transports/shm/frame_pipe.hpp>
#include <towpath/transports/shm/shm_transport.hpp>
#include <towpath/transports/shm/unix_socket.hpp>

#include <atomic>
#include <numeric>

namespace towpath::test {
namespace {

/// A transport, and all that has happened to it.
class side {
public:
  explicit side(const transport_config& config = {}) : path(must(shm::make_shm_transport(config))) {
    path->start(log_);
  }
  side(const side&) = delete;
  side& operator=(const side&) = delete;
  ~side() { path->stop(); }

  bool has_opened(channel_id channel) const {
    return eventually(
        [&] { return log_->read([&] { return std::ranges::count(log_->opened, channel) == 1; }); });
  }

  status await_close(channel_id channel) const {
    if (!eventually([&] { return has_closed(channel); }))
      return {};
    return log_->read([&] { return log_->closed.at(channel); });
  }

  bool has_closed(channel_id channel) const {
    return log_->read([&] { return log_->closed.contains(channel); });
  }

  std::vector<frame> await_frames(std::size_t count) const {
    eventually([&] { return log_->read([&] { return log_->frames.size() >= count; }); });
    return log_->read([this] { return log_->frames; });
  }

  std::shared_ptr<transport> path;

private:
  struct recorder final : transport_events {
    template <class Action>
    auto read(Action action) -> decltype(action()) {
      const std::lock_guard lock{mutex};
      return action();
    }

    void on_opened(channel_id channel) override {
      read([&] { opened.push_back(channel); });
    }
    void on_frame(channel_id, frame content) override {
      read([&] { frames.push_back(std::move(content)); });
    }
    void on_closed(channel_id channel, const error& reason) override {
      read([&] { closed.emplace(channel, reason); });
    }

    std::mutex mutex;
    std::vector<channel_id> opened;
    std::vector<frame> frames;
    std::map<channel_id, error> closed;
  };

  std::shared_ptr<recorder> log_ = std::make_shared<recorder>();
};

struct connected {
  connected() { BOOST_REQUIRE(host.has_opened(invited.channel) && guest.has_opened(channel)); }

  /// Moves `local` as one record that lies in `extents`.
  result<transfer_report> move(transfer_direction direction, std::vector<std::uint8_t>& local,
                               location_list remote, const std::function<bool()>& stopped = {}) {
    const auto size = static_cast<std::uint32_t>(local.size());
    const tile_group whole{.data = reinterpret_cast<std::byte*>(local.data()),
                           .tiles = 1,
                           .rows = 1,
                           .columns = size,
                           .column_stride = 1,
                           .element_bytes = 1};
    const transfer_request request{direction,
                                   std::move(remote),
                                   std::make_shared<packed_layout>(packed_layout{{whole}, size, 1}),
                                   {0},
                                   must(select_copy_kernels({}))};
    return guest.path->transfer(channel, request, stopped);
  }

  location_list two_pieces() const {
    return {memory->id(), {{0, 3, 2}}, {{0, 8192, 1024}, {0, 64, 2048}}};
  }

  std::shared_ptr<arena> memory = must(arena::create(64 * kib, 4, incarnation{5}));
  side host{{.listen = true, .exported = memory, .max_peers = 2}};
  side guest;
  invitation invited = must(host.path->invite());
  channel_id channel = must(guest.path->dial(invited.ticket));
  std::vector<std::uint8_t> data = std::vector<std::uint8_t>(3000, 9);
};

} // namespace

BOOST_FIXTURE_TEST_SUITE(transport_test, connected)

BOOST_AUTO_TEST_CASE(frames_keep_their_order_both_ways_across_sleeps) {
  constexpr std::uint64_t count = 400;
  const auto size_of_call = [](std::uint64_t call) { return call % 50 == 0 ? 300 * kib : call; };
  for (std::uint64_t call = 0; call < count; ++call) {
    must(guest.path->send(channel, {frame_kind::request, call, byte_buffer(size_of_call(call))}));
    must(host.path->send(invited.channel,
                         {frame_kind::reply, call, byte_buffer(size_of_call(call))}));
    if (call % 20 == 0)
      std::this_thread::sleep_for(1ms);
    if (call % 7 == 0)
      guest.path->poll_briefly([] { return false; });
  }
  for (const auto& frames : {host.await_frames(count), guest.await_frames(count)}) {
    BOOST_REQUIRE_EQUAL(frames.size(), count);
    for (std::uint64_t call = 0; call < count; ++call)
      BOOST_REQUIRE(frames[call].call == call && frames[call].payload.size() == size_of_call(call));
  }
  BOOST_CHECK(
      fails(guest.path->send(channel, {frame_kind::request, 0, byte_buffer(max_frame_bytes + 1)}),
            errc::invalid_argument, "limit"));
}

BOOST_AUTO_TEST_CASE(a_record_in_two_extents_is_written_and_read_back) {
  std::iota(data.begin(), data.end(), 0);
  const auto written = must(move(transfer_direction::write, data, two_pieces()));
  BOOST_CHECK(memory->bytes().data()[64 + 5] == std::byte{5});
  std::vector<std::uint8_t> back(data.size());
  const auto read = must(move(transfer_direction::read, back, two_pieces()));
  BOOST_CHECK(back == data && read.checksums == written.checksums && read.current == 1);
}

BOOST_AUTO_TEST_CASE(a_slot_that_is_reused_during_a_read_is_reported) {
  const auto reuse = [this] {
    memory->advance(3);
    return false;
  };
  BOOST_CHECK_EQUAL(must(move(transfer_direction::read, data, two_pieces(), reuse)).current, 0U);
  BOOST_CHECK(fails(move(transfer_direction::write, data, two_pieces()), errc::stale_handle));
}

BOOST_AUTO_TEST_CASE(locations_from_a_peer_are_checked) {
  const auto altered = [this](auto change) {
    auto remote = two_pieces();
    change(remote);
    return move(transfer_direction::write, data, remote);
  };
  BOOST_CHECK(fails(altered([](auto& r) { r.owner = incarnation{6}; }), errc::stale_handle));
  BOOST_CHECK(
      fails(altered([](auto& r) { r.extents[0].offset = 65000; }), errc::protocol, "outside"));
  BOOST_CHECK(
      fails(altered([](auto& r) { r.extents[0].region = UINT32_MAX; }), errc::protocol, "outside"));
  BOOST_CHECK(
      fails(altered([](auto& r) { r.extents[0].size = 1; }), errc::protocol, "are to be moved"));
  BOOST_CHECK(fails(altered([](auto& r) { r.locations[0].guard = 4; }), errc::protocol));
  BOOST_CHECK(fails(altered([](auto& r) { r.locations[0].extents = 3; }), errc::protocol));
  BOOST_CHECK(fails(altered([](auto& r) { r.locations.clear(); }), errc::protocol));
}

BOOST_AUTO_TEST_CASE(a_ticket_works_once_and_cannot_be_guessed) {
  BOOST_CHECK(
      fails(guest.await_close(must(guest.path->dial(invited.ticket))), errc::unauthenticated));
  auto forged = must(host.path->invite()).ticket;
  forged.secret[0] ^= 1;
  BOOST_CHECK(fails(guest.await_close(must(guest.path->dial(forged))), errc::unauthenticated));
  BOOST_CHECK(fails(host.path->invite(), errc::overloaded, "max_clients"));
  BOOST_CHECK(fails(guest.path->dial({"shm", "@towpath-nobody", ""}), errc::unreachable,
                    "@towpath-nobody"));
}

BOOST_AUTO_TEST_CASE(silent_and_garbled_strangers_hold_nobody_up) {
  std::vector<unique_fd> strangers;
  for (int count = 0; count < 100; ++count) {
    strangers.push_back(must(shm::connect_to(invited.ticket.address)));
    if (count % 10 == 0)
      must(shm::send_packet(strangers.back().get(), byte_buffer(count + 1, std::byte{0xff})));
  }
  BOOST_CHECK(guest.has_opened(must(guest.path->dial(must(host.path->invite()).ticket))));
}

BOOST_AUTO_TEST_CASE(the_inviter_hears_of_a_close_only_when_no_transfer_runs) {
  bool closed_early = true;
  must(move(transfer_direction::write, data, two_pieces(), [&] {
    host.path->close(invited.channel, {errc::protocol, "enough"});
    static_cast<void>(guest.await_close(channel));
    std::this_thread::sleep_for(50ms);
    closed_early = host.has_closed(invited.channel);
    return false;
  }));
  BOOST_CHECK(!closed_early);
  BOOST_CHECK(fails(host.await_close(invited.channel), errc::protocol, "enough"));
  BOOST_CHECK(fails(move(transfer_direction::write, data, two_pieces()), errc::peer_lost));
}

BOOST_AUTO_TEST_CASE(frames_sent_before_a_close_still_arrive) {
  must(guest.path->send(channel, {frame_kind::notice, 42, {}}));
  guest.path->stop();
  BOOST_CHECK(fails(host.await_close(invited.channel), errc::peer_lost));
  BOOST_CHECK_EQUAL(host.await_frames(1).at(0).call, 42U);
}

BOOST_AUTO_TEST_CASE(an_arena_larger_than_memory_is_an_error_at_once) {
  BOOST_CHECK(fails(arena::create(gib << 20U, 1, {}), errc::out_of_memory, "1 PiB"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
