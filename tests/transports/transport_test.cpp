// The conformance suite. It runs once for each transport, which the command line names.

#include <support/checks.hpp>
#include <support/gpus.hpp>
#include <support/transport_side.hpp>
#include <support/variant.hpp>

#include <towpath/core/executor.hpp>
#include <towpath/transports/arena.hpp>
#include <towpath/transports/cuda/cuda_transport.hpp>
#include <towpath/transports/frame_stream.hpp>
#include <towpath/transports/nccl/nccl_transport.hpp>
#include <towpath/transports/net/credentials.hpp>
#include <towpath/transports/net/tcp_socket.hpp>
#include <towpath/transports/net/ticket_table.hpp>
#include <towpath/transports/rdma/rdma_transport.hpp>
#include <towpath/transports/shm/shm_transport.hpp>
#include <towpath/transports/shm/unix_socket.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <numeric>

#include <sys/socket.h>

namespace towpath::test {
namespace {

bool is_local() {
  return variant() == "shm" || variant() == "cuda";
}

std::shared_ptr<transport> make(transport_config config) {
  config.gpu = must(gpu::open({device_kind::cuda}));
  config.listen_host = variant() == "ipv6" ? "::1" : "127.0.0.1";
  config.rdma_device = config.listen ? "rxe0" : "rxe1";
  if (variant() == "tls") {
    const credentials files{test_credentials()};
    must(files.create_if_missing());
    config.credentials = must(tls_context::load(files));
    config.require_tls = true;
  }
  const auto factory = variant() == "shm"    ? shm::make_shm_transport
                       : variant() == "cuda" ? cuda::make_cuda_transport
                       : variant() == "nccl" ? nccl::make_nccl_transport
                       : variant() == "rdma" ? rdma::make_rdma_transport
                                             : tcp::make_tcp_transport;
  return must(factory(config));
}

struct side : transport_side {
  explicit side(const transport_config& config = {}) : transport_side(make(config)) {}
};

bool is_over_tcp(boost::unit_test::test_unit_id) {
  return !is_local() && variant() != "rdma";
}

using future_report = std::future<result<transfer_report>>;

bool has_ended(const future_report& report, duration within = {}) {
  return report.wait_for(within) == std::future_status::ready;
}

/// A layout of one record, which has a group for each of `parts` equal parts of `local`.
std::shared_ptr<packed_layout> layout_of(std::span<std::uint8_t> local, std::uint32_t parts = 1) {
  const auto size = static_cast<std::uint32_t>(local.size() / parts);
  auto layout = std::make_shared<packed_layout>(packed_layout{{}, local.size(), 1});
  for (std::uint64_t offset = 0; offset < local.size(); offset += size)
    layout->groups.push_back({.data = reinterpret_cast<std::byte*>(&local[offset]),
                              .tiles = 1,
                              .rows = 1,
                              .columns = size,
                              .column_stride = 1,
                              .element_bytes = 1,
                              .packed_offset = offset});
  return layout;
}

struct connected : with_gpu {
  connected() { BOOST_REQUIRE(host.has_opened(invited.channel) && guest.has_opened(channel)); }

  /// Moves `local` as one record that lies in `extents`.
  result<transfer_report> move(transfer_direction direction, std::vector<std::uint8_t>& local,
                               location_list remote, const std::function<bool()>& stopped = {}) {
    const transfer_request request{
        direction, std::move(remote), layout_of(local), {0}, must(select_copy_kernels())};
    return guest.path->transfer(channel, request, stopped);
  }

  status pull(const remote_tensor& source, const tensor_view& into, byte_range range) const {
    return guest.path->pull(channel, {source, into, range, must(select_copy_kernels())}, {});
  }

  /// Into a tensor on any device.
  status run_pull(const remote_tensor& source, const tensor_view& into, byte_range range) const {
    pull_request request{source, into, range, must(select_copy_kernels())};
    must(request.gpu.add(into));
    const auto report = run_transfer(*guest.path, channel, request);
    return report ? status{} : report.error();
  }

  /// As an I/O actor does it.
  template <class Request>
  future_report post(channel_id over, std::shared_ptr<Request> request) const {
    const auto ended = std::make_shared<std::promise<result<transfer_report>>>();
    auto report = ended->get_future();
    post_transfer(
        guest.path, over, std::move(request), *one_thread,
        [ended](result<transfer_report> outcome) { ended->set_value(std::move(outcome)); });
    return report;
  }

  static std::shared_ptr<pull_request> pull_of(const exposure& source, const tensor_view& into) {
    auto request = std::make_shared<pull_request>();
    request->source = source.remote;
    request->destination = into;
    request->range = {0, into.bytes()};
    request->kernels = must(select_copy_kernels());
    must(request->gpu.add(into));
    return request;
  }

  static tensor_view view_of(std::vector<std::uint8_t>& bytes) {
    return tensor_view::contiguous(bytes.data(), dtype::u8, {std::ssize(bytes)});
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
  std::shared_ptr<executor> one_thread = make_thread_executor();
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
  const closed_port port;
  const std::string nowhere =
      is_local() ? "@towpath-nobody" : (variant() == "tls" ? "tls:" : "") + port.address;
  const auto lost = guest.path->dial({"", nowhere, ""});
  BOOST_CHECK(
      fails(lost ? guest.await_close(*lost) : lost.error(), errc::unreachable, nowhere.substr(4)));
}

BOOST_AUTO_TEST_CASE(silent_and_garbled_connections_hold_nobody_up) {
  std::vector<unique_fd> unauthenticated;
  for (int count = 0; count < 200; ++count) {
    const auto address = invited.ticket.address.substr(variant() == "tls" ? 4 : 0);
    unauthenticated.push_back(
        must(is_local() ? shm::connect_to(address)
                        : tcp_connect(must(parse_address(address)), steady_clock::now() + 20s)));
    if (const byte_buffer noise(count + 1, std::byte{0xff}); count % 10 == 0)
      ::send(unauthenticated.back().get(), noise.data(), noise.size(), MSG_NOSIGNAL);
  }
  BOOST_CHECK(guest.has_opened(must(guest.path->dial(must(host.path->invite()).ticket))));
}

BOOST_AUTO_TEST_CASE(nothing_is_written_once_the_inviter_has_heard_of_a_close) {
  std::optional<std::byte> at_close;
  const auto* first_byte = memory->bytes().data() + 8192;
  static_cast<void>(
      move(transfer_direction::write, data, two_pieces(), [&, first = true]() mutable {
        if (std::exchange(first, false)) {
          host.path->close(invited.channel, {errc::protocol, "enough"});
          std::this_thread::sleep_for(100ms);
        }
        if (!at_close && host.has_closed(invited.channel))
          at_close = *first_byte;
        return false;
      }));
  BOOST_CHECK(fails(host.await_close(invited.channel), errc::protocol, "enough"));
  BOOST_CHECK(at_close.value_or(*first_byte) == *first_byte);
  BOOST_CHECK(!guest.await_close(channel));
  BOOST_CHECK(fails(move(transfer_direction::write, data, two_pieces()), errc::peer_lost));
}

BOOST_AUTO_TEST_CASE(more_records_than_any_queue_holds_wait_their_turn) {
  constexpr std::uint32_t count = 500;
  data.resize(count * std::size_t{64});
  std::iota(data.begin(), data.end(), 1);
  const tile_group row{.data = reinterpret_cast<std::byte*>(data.data()),
                       .page_stride = 64,
                       .tiles = 1,
                       .rows = 1,
                       .columns = 64,
                       .column_stride = 1,
                       .element_bytes = 1,
                       .packed_offset = 32};
  transfer_request request{transfer_direction::write,
                           {memory->id()},
                           std::make_shared<packed_layout>(packed_layout{{row}, 128, 1}),
                           {},
                           must(select_copy_kernels())};
  for (std::uint32_t record = 0; record < count; ++record) {
    request.remote.locations.push_back({0, 0, 1});
    request.remote.extents.push_back({0, record * 128, 128});
    request.pages.push_back(record);
  }
  BOOST_CHECK_EQUAL(must(guest.path->transfer(channel, request, {})).current, count);
  const auto* last = memory->bytes().data() + std::size_t{count - 1} * 128;
  BOOST_CHECK(std::memcmp(last + 32, &data[data.size() - 64], 64) == 0 && last[31] == std::byte{} &&
              last[96] == std::byte{});
}

BOOST_AUTO_TEST_CASE(a_range_of_an_exposed_tensor_is_pulled_and_nothing_else) {
  std::vector<std::uint32_t> own(300'000);
  std::iota(own.begin(), own.end(), 0);
  std::memcpy(memory->bytes().data(), own.data(), 64 * kib);
  for (const auto& source :
       {tensor_view::contiguous(own.data(), dtype::u32, {300'000}),
        tensor_view::contiguous(memory->bytes().data(), dtype::u32, {16'000})}) {
    const auto exposed = must(host.path->expose(invited.channel, source));
    std::vector<std::uint32_t> every_other(2 * source.elements());
    must(pull(exposed.remote, {every_other.data(), dtype::u32, source.shape, {2}},
              {40, source.bytes() - 4}));
    std::vector<std::uint32_t> expected(every_other.size());
    for (std::uint32_t at = 10; at < source.elements() - 1; ++at)
      expected[std::size_t{2} * at] = at;
    BOOST_CHECK(every_other == expected);
  }
}

BOOST_AUTO_TEST_CASE(a_range_is_pulled_into_a_gpu_and_nothing_else) {
  // The cuda transport lends only to a peer that it has heard from, as a relay's sender has.
  must(guest.path->send(channel, {frame_kind::notice}));
  host.await_frames(1);
  std::vector<std::uint32_t> own(variant() == "rdma" ? 30'000 : 2'300'000);
  std::iota(own.begin(), own.end(), 0);
  const gpu_mirror own_on_gpu{*way, own};
  const auto source = tensor_view::contiguous(own.data(), dtype::u32, {std::ssize(own)});
  for (const auto& [from, stride] :
       {std::pair{source, 1}, {source, 2}, {own_on_gpu.of(source), 2}}) {
    std::vector<std::uint32_t> got(stride * own.size());
    const gpu_mirror got_on_gpu{*way, got};
    const auto exposed = host.path->expose(invited.channel, from);
    const auto pulled =
        exposed ? run_pull(exposed->remote,
                           got_on_gpu.of({got.data(), dtype::u32, from.shape, {stride}}),
                           {40, from.bytes() - 4})
                : exposed.error();
    // A real GPU neither shares memory with its own process, nor has two ranks of a communicator.
    if (gpu::holds(from) && !pulled && (!gpus || (variant() != "cuda" && variant() != "nccl"))) {
      BOOST_CHECK(fails(pulled, errc::not_implemented));
      continue;
    }
    must(pulled);
    got_on_gpu.fetch();
    std::vector<std::uint32_t> expected(got.size());
    for (std::uint32_t at = 10; at < own.size() - 1; ++at)
      expected[std::size_t{at} * stride] = at;
    BOOST_CHECK(got == expected);
  }
}

BOOST_AUTO_TEST_CASE(a_pull_outside_what_a_gpu_exposed_fails) {
  const gpu_mirror small{*way, data};
  auto exposed = host.path->expose(
      invited.channel, small.of(tensor_view::contiguous(data.data(), dtype::u8, {3000})));
  auto forged = exposed ? exposed->remote : remote_tensor{.strides = {1}};
  forged.shape = {9000};
  std::vector<std::uint8_t> got(9000);
  BOOST_CHECK(!run_pull(forged, tensor_view::contiguous(got.data(), dtype::u8, {9000}), {0, 9000}));
}

BOOST_AUTO_TEST_CASE(a_gpu_writes_and_reads_records_with_the_cpus_checksums) {
  data.resize(3072);
  std::iota(data.begin(), data.end(), 0);
  const auto expected = must(move(transfer_direction::write, data, two_pieces())).checksums;
  const auto original = data;
  std::ranges::fill(data, 0);
  const gpu_mirror on_gpu{*way, data};
  const auto view = on_gpu.of(tensor_view::contiguous(data.data(), dtype::u8, {3072}));
  const tile_group whole{.data = static_cast<std::byte*>(view.data),
                         .tiles = 1,
                         .rows = 1,
                         .columns = 3072,
                         .column_stride = 1,
                         .element_bytes = 1};
  for (const auto direction : {transfer_direction::read, transfer_direction::write}) {
    transfer_request request{direction,
                             two_pieces(),
                             std::make_shared<packed_layout>(packed_layout{{whole}, 3072, 1}),
                             {0},
                             must(select_copy_kernels()),
                             must(way->after(0))};
    BOOST_CHECK(must(run_transfer(*guest.path, channel, request)).checksums == expected);
    if (direction == transfer_direction::read)
      std::memset(memory->bytes().data(), 0, 64 * kib);
  }
  must(move(transfer_direction::read, data, two_pieces()));
  BOOST_CHECK(data == original);
}

BOOST_AUTO_TEST_CASE(a_pull_outside_what_was_exposed_fails) {
  const auto source = tensor_view::contiguous(memory->bytes().data() + 63 * kib, dtype::u8, {1024});
  auto forged = must(host.path->expose(invited.channel, source));
  forged.remote.shape = {3000};
  BOOST_CHECK(
      !pull(forged.remote, tensor_view::contiguous(data.data(), dtype::u8, {3000}), {0, 3000}));
}

BOOST_AUTO_TEST_CASE(posted_transfers_go_in_stages_and_posted_pulls_reach_any_device) {
  data.resize(3072);
  std::iota(data.begin(), data.end(), 0);
  const auto written = must(move(transfer_direction::write, data, two_pieces()));
  std::vector<std::uint8_t> back(data.size());
  std::vector<std::size_t> arrived;
  const auto staged = std::make_shared<transfer_request>();
  staged->remote = two_pieces();
  staged->layout = layout_of(back, 3);
  staged->pages = {0};
  staged->kernels = must(select_copy_kernels());
  staged->stage_ends = {1, 3};
  staged->on_stage = [&](std::size_t) {
    arrived.push_back(std::ranges::mismatch(back, data).in1 - back.begin());
  };
  BOOST_CHECK(must(post(channel, staged).get()).checksums == written.checksums);
  // Byte 1024 is zero, as it was before it arrived.
  BOOST_CHECK((arrived == std::vector<std::size_t>{1025, 3072}));

  const auto exposed = must(host.path->expose(invited.channel, view_of(data)));
  std::vector<std::vector<std::uint8_t>> got(50, std::vector<std::uint8_t>(data.size()));
  const gpu_mirror first_on_gpu{*way, got[0]};
  std::vector<future_report> reports;
  reports.reserve(got.size());
  for (auto& each : got)
    reports.push_back(
        post(channel,
             pull_of(exposed, reports.empty() ? first_on_gpu.of(view_of(each)) : view_of(each))));
  for (auto& each : reports)
    must(each.get());
  first_on_gpu.fetch();
  BOOST_CHECK_EQUAL(std::ranges::count(got, data), 50);
}

BOOST_AUTO_TEST_CASE(pulls_from_a_peer_that_hangs_hold_no_thread_and_each_ends_once,
                     *boost::unit_test::precondition(is_over_tcp)) {
  const side hanging{{.listen = true}};
  const auto offered = must(hanging.path->invite());
  const auto stuck = must(guest.path->dial(offered.ticket));
  BOOST_REQUIRE(hanging.has_opened(offered.channel) && guest.has_opened(stuck));
  const auto unreachable = must(hanging.path->expose(offered.channel, view_of(data)));
  const auto blocked = hanging.block_events();
  must(guest.path->send(stuck, {}));

  std::vector<std::uint8_t> untouched(data.size());
  std::vector<std::shared_ptr<pull_request>> pulls;
  std::vector<future_report> reports;
  while (pulls.size() < 100)
    reports.push_back(post(stuck, pulls.emplace_back(pull_of(unreachable, view_of(untouched)))));
  std::vector<std::uint8_t> got(data.size());
  const auto healthy = must(host.path->expose(invited.channel, view_of(data)));
  must(post(channel, pull_of(healthy, view_of(got))).get());
  BOOST_CHECK(got == data);

  // The last is still queued, and the first has a connection.
  for (const std::size_t index : {99, 0}) {
    pulls[index]->gate.stop();
    BOOST_CHECK(has_ended(reports[index], 5s) && !reports[index].get());
  }
  const auto rest = std::span{reports}.subspan(1, 98);
  BOOST_CHECK(std::ranges::none_of(rest, [](const auto& each) { return has_ended(each); }));
  guest.path->stop();
  for (auto& each : rest)
    BOOST_REQUIRE(has_ended(each) && !each.get());
  BOOST_CHECK(untouched == std::vector<std::uint8_t>(data.size()));
}

BOOST_AUTO_TEST_CASE(a_host_name_in_a_ticket_is_resolved,
                     *boost::unit_test::precondition([](auto) { return variant() == "tcp"; })) {
  const side named{{.listen = true, .advertise_host = "localhost"}};
  BOOST_CHECK(guest.has_opened(must(guest.path->dial(must(named.path->invite()).ticket))));
}

BOOST_AUTO_TEST_CASE(whatever_moves_ranges_of_an_arena_carries_records) {
  const auto copy = [this](transfer_direction direction, std::span<const remote_range> ranges,
                           std::span<std::byte> local) {
    for (const auto& range : ranges) {
      const auto theirs = memory_of(*memory, range.part).subspan(range.offset, range.size);
      if (direction == transfer_direction::write)
        std::ranges::copy(local.first(range.size), theirs.begin());
      else
        std::ranges::copy(theirs, local.begin());
      local = local.subspan(range.size);
    }
    return status{};
  };
  std::iota(data.begin(), data.end(), 0);
  const transfer_request request{
      transfer_direction::write, two_pieces(), layout_of(data), {0}, must(select_copy_kernels())};
  const auto written = must(ranged_transfer(shape_of(*memory), request, copy, {}));
  std::vector<std::uint8_t> back(data.size());
  const auto read = must(move(transfer_direction::read, back, two_pieces()));
  BOOST_CHECK(back == data && read.checksums == written.checksums);
}

BOOST_AUTO_TEST_CASE(an_unused_ticket_expires_and_a_used_one_counts_until_its_channel_closes) {
  ticket_table tickets{2};
  const time_point start;
  const auto used = must(tickets.issue(channel_id{1}, start));
  const auto unused = must(tickets.issue(channel_id{2}, start + 1s));
  BOOST_CHECK(!tickets.find_redeemed(used) && must(tickets.redeem(used)) == channel_id{1});
  BOOST_CHECK(fails(tickets.issue(channel_id{3}, start), errc::overloaded));
  BOOST_CHECK(tickets.take_expired(start + 10s).empty() && tickets.next_expiry() == start + 11s);
  BOOST_CHECK(tickets.take_expired(start + 11s) == std::vector{channel_id{2}});
  BOOST_CHECK(!tickets.redeem(unused) && !tickets.redeem(used) && tickets.find_redeemed(used));
  tickets.release(channel_id{1});
  BOOST_CHECK(!tickets.find_redeemed(used) && tickets.issue(channel_id{4}, start) &&
              tickets.issue(channel_id{5}, start));
}

BOOST_AUTO_TEST_CASE(frames_sent_before_a_close_still_arrive) {
  must(guest.path->send(channel, {frame_kind::notice, 42, {}}));
  guest.path->stop();
  BOOST_CHECK(fails(host.await_close(invited.channel), errc::peer_lost));
  BOOST_CHECK_EQUAL(host.await_frames(1).at(0).call, 42U);
}

BOOST_AUTO_TEST_CASE(a_flipped_bit_in_a_stream_of_frames_is_never_delivered) {
  frame_encoder out;
  must(out.push({frame_kind::reply, 7, byte_buffer(20, std::byte{3})}));
  for (std::size_t bit = 0; bit <= out.next().size() * 8; ++bit) {
    byte_buffer bytes{out.next().begin(), out.next().end()};
    const bool intact = bit == bytes.size() * 8;
    if (!intact)
      bytes[bit / 8] ^= std::byte{1} << bit % 8;
    frame_decoder in;
    in.feed(bytes);
    const auto popped = in.pop();
    BOOST_REQUIRE_EQUAL(popped && popped->has_value(), intact);
  }
}

BOOST_AUTO_TEST_CASE(an_arena_larger_than_memory_is_an_error_at_once) {
  BOOST_CHECK(fails(arena::create(gib << 20U, 1, {}), errc::out_of_memory, "1 PiB"));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
