#include <towpath/cli/bench/suites.hpp>

#include <towpath/cli/bench/baselines.hpp>
#include <towpath/cli/bench/process_use.hpp>
#include <towpath/cli/bench/relay_sender.hpp>
#include <towpath/cli/pattern.hpp>
#include <towpath/cli/progress.hpp>
#include <towpath/cli/scratch_folder.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/resources.hpp>
#include <towpath/transports/transport.hpp>

#include <cstring>

namespace towpath::cli {
namespace {

constexpr std::uint64_t working_set = relay_tensor_count * relay_tensor_bytes;
constexpr std::uint32_t sender_credits = relay_tensor_count + 1;
constexpr std::size_t small_repeats = 2000;
constexpr std::size_t soak_transfers = 100'000;
constexpr const char* round_trip = "one loopback TCP round trip";

class reply_counter final : public transport_events {
public:
  void on_opened(channel_id) override { ++events; }
  void on_frame(channel_id, frame) override { ++events; }
  void on_closed(channel_id, const error&) override { events = UINT64_MAX; }

  std::atomic<std::uint64_t> events{0};
};

class relay_bench {
public:
  relay_bench(relay_sender& sender, relay_options options, mapping source, mapping destination)
      : sender_(sender), options_(std::move(options)), source_(std::move(source)),
        destination_(std::move(destination)) {
    std::memset(source_.data(), 1, working_set);
  }

  result<bench_rows> run() {
    TOWPATH_TRY(shm, create_relay("shm", options_));
    TOWPATH_TRY(tcp, create_relay("tcp", options_));
    options_.read_peer_memory = false;
    TOWPATH_TRY(staged, create_relay("shm", options_));
    TOWPATH_CHECK(measure_large("relay.shm.arena", *shm, source_kind::arena));
    TOWPATH_CHECK(measure_large("relay.shm", *shm, source_kind::ordinary));
    TOWPATH_CHECK(measure_large("relay.shm.strided", *shm, source_kind::strided));
    TOWPATH_CHECK(measure_large("relay.shm.staged", *staged, source_kind::ordinary));
    TOWPATH_CHECK(measure_large("relay.tcp", *tcp, source_kind::ordinary, "a plain loopback socket",
                                time_tcp_stream));
    TOWPATH_CHECK(measure_frames());
    const auto small = [&] {
      return time_each(small_repeats, [&] { return transfer(*shm, source_kind::small, 0); });
    };
    TOWPATH_TRY(times, compare("relay.small", small,
                               [] { return time_tcp_round_trip(relay_small_bytes); }));
    rows_.push_back(times.as_latency("relay.small", round_trip));
    TOWPATH_CHECK(measure_footprint(*shm));
    return rows_;
  }

private:
  std::span<std::uint64_t> words_of(std::size_t index, std::uint64_t bytes) const {
    return {reinterpret_cast<std::uint64_t*>(destination_.data() + index * relay_tensor_bytes),
            bytes / 8};
  }

  /// A whole put and get, until the sender has its credit back.
  status transfer(relay& receiver, source_kind kind, std::size_t index) {
    TOWPATH_TRY(metadata, sender_.put(kind, index));
    const auto words = words_of(index, metadata.bytes());
    const auto into = tensor_view::contiguous(words.data(), dtype::u64, {std::ssize(words)});
    TOWPATH_CHECK(receiver.get_async(metadata, {into}, {}).wait_for_completion());
    return sender_.completion();
  }

  status measure_large(const std::string& name, relay& receiver, source_kind kind,
                       const char* baseline = "memcpy",
                       decltype(time_memcpy)* time_baseline = time_memcpy) {
    const auto all = [&] {
      return time_each(1, [&]() -> status {
        for (std::size_t index = 0; index < relay_tensor_count; ++index)
          TOWPATH_CHECK(transfer(receiver, kind, index));
        return {};
      });
    };
    // The baseline runs first in each pair, and overwrites what the last transfer left.
    TOWPATH_TRY(times, compare(name, all, [&] {
                  return time_baseline(destination_.data(), {source_.data(), working_set});
                }));
    for (std::size_t index = 0; index < relay_tensor_count; ++index)
      if (!pattern{index}.matches(words_of(index, relay_tensor_bytes)))
        return fail(errc::internal, "{} delivered the wrong bytes", name);
    rows_.push_back(times.as_bandwidth(name, baseline, working_set));
    return {};
  }

  status measure_frames() {
    TOWPATH_TRY(ticket, sender_.echo_ticket());
    TOWPATH_TRY(path, make_transport("shm", {}));
    const auto counter = std::make_shared<reply_counter>();
    path->start(counter);
    const auto channel = path->dial(ticket);
    const auto await = [&, expected = std::uint64_t{0}]() mutable {
      const auto arrived = [&counter, count = ++expected] { return counter->events >= count; };
      while (!arrived())
        path->poll_briefly(arrived);
    };
    std::function<void()> next_event = await;
    const auto there_and_back = [&]() -> status {
      TOWPATH_CHECK(path->send(*channel, {frame_kind::request, 1, byte_buffer(relay_small_bytes)}));
      next_event();
      return {};
    };
    if (channel)
      next_event();
    const auto times =
        channel ? compare(
                      "relay.frame", [&] { return time_each(small_repeats, there_and_back); },
                      [] { return time_tcp_round_trip(relay_small_bytes); })
                : channel.error();
    path->stop();
    TOWPATH_CHECK(times);
    rows_.push_back(times->as_latency("relay.frame", round_trip));
    return {};
  }

  /// The sender's memory and descriptors, without the benchmark's own tensors.
  result<std::pair<double, double>> footprint() const {
    TOWPATH_TRY(resident, memory_of(sender_.pid(), "VmRSS:"));
    std::error_code ignored;
    const std::filesystem::directory_iterator descriptors{fmt::format("/proc/{}/fd", sender_.pid()),
                                                          ignored};
    return std::pair{static_cast<double>(resident - 2 * working_set) / mib,
                     static_cast<double>(std::distance(descriptors, {}))};
  }

  status measure_footprint(relay& receiver) {
    TOWPATH_TRY(before, footprint());
    progress_bar progress{"relay.memory", soak_transfers};
    for (std::size_t done = 0; done < soak_transfers; ++done, progress.step())
      TOWPATH_CHECK(done % 4 == 0 ? sender_.put_and_abort()
                                  : transfer(receiver, source_kind::small, 0));
    TOWPATH_TRY(after, footprint());
    constexpr double allowed = sender_credits * 64 + 32;
    constexpr const char* earlier = "before 100,000 transfers with aborts";
    rows_.push_back(
        {"relay.memory", after.first, "MiB", "pool + 32 MiB", allowed, allowed / after.first});
    rows_.push_back({"relay.memory.flat", after.first, "MiB", earlier, before.first,
                     before.first / after.first});
    rows_.push_back({"relay.descriptors.flat", after.second, "open", earlier, before.second,
                     before.second / after.second});
    return {};
  }

  relay_sender& sender_;
  relay_options options_;
  mapping source_;
  mapping destination_;
  bench_rows rows_;
};

} // namespace

result<bench_rows> measure_relay(const bench_options&) {
  TOWPATH_CHECK(check_memory(6 * working_set, "the benchmark"));
  const scratch_folder credentials;
  TOWPATH_TRY(sender,
              relay_sender::start({.credits = sender_credits, .credentials = credentials.path()}));
  TOWPATH_TRY(source, mapping::anonymous(working_set));
  TOWPATH_TRY(destination, mapping::anonymous(working_set));
  return relay_bench{*sender,
                     {.credits = 1, .slot_size_mb = 1, .credentials = credentials.path()},
                     std::move(source),
                     std::move(destination)}
      .run();
}

} // namespace towpath::cli
