#include <towpath/experts/grpc/worker.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/grpc/worker_channel.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/weights/floats.hpp>

#include <algorithm>
#include <future>
#include <random>

namespace towpath::detail::experts {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_samples = 8;
constexpr duration longest_step = 3s;

// Rounding to bfloat16 costs under 1%, int8 up to 3% and int4 up to 33%. Unrelated weights differ
// by 140%.
constexpr double max_difference = 0.1;
constexpr double max_int4_difference = 0.5;

/// What a host gave for the test token.
struct sample {
  expert_id id;
  std::uint64_t fingerprint;
  std::string numerics;
  std::vector<float> row;
};

/// The token is the same every time, and exact in every dtype.
byte_buffer test_request(std::uint32_t hidden, expert_id id, std::uint64_t fingerprint) {
  std::minstd_rand random;
  std::vector<float> token(hidden);
  for (auto& value : token)
    value = static_cast<float>(random() % 257) / 64 - 2;
  const auto x = std::as_bytes(std::span{token});
  auto payload = encode(
      {dtype::f32, id.layer, hidden, longest_step / 1ms, fingerprint, {0}, {id.index}}, x.size());
  std::ranges::copy_backward(x, payload.end());
  return payload;
}

/// Waits for the row that `start` asks for. It gets the handler for the reply.
template <class Start>
result<std::vector<float>> await_row(std::uint32_t hidden, time_point deadline, Start start) {
  const auto promised = std::make_shared<std::promise<result<byte_buffer>>>();
  auto reply = promised->get_future();
  TOWPATH_CHECK(
      start([promised](result<byte_buffer> payload) { promised->set_value(std::move(payload)); }));
  if (reply.wait_until(deadline) != std::future_status::ready)
    return fail(errc::timeout, "no answer came within {}", format_duration(longest_step));
  TOWPATH_TRY(payload, reply.get());
  TOWPATH_TRY(bytes, decode_reply(payload).rows);
  std::vector<float> row(hidden);
  if (bytes.size() != hidden * sizeof(float))
    return fail(errc::protocol, "its reply does not fit the request");
  widen(bytes.data(), dtype::f32, row);
  return row;
}

/// A Towpath host that has the expert, and is not late if any is not.
host_link* host_of(const route& way) {
  host_link* best = nullptr;
  for (const auto& each : way.replicas)
    if (!each.foreign && (best == nullptr || best->late_since() != never))
      best = each.link;
  return best;
}

result<sample> take_sample(const route_table& table, expert_id id, time_point deadline) {
  const auto& way = *table.find(id);
  auto& host = *host_of(way);
  TOWPATH_TRY(offer, host.offer());
  auto row = await_row(table.model.hidden, deadline, [&](const auto& done) {
    return host.send(test_request(table.model.hidden, id, way.fingerprint), cost_of(1, 1), done);
  });
  if (!row)
    return about("it cannot be compared with " + host.address(), row.error());
  return sample{id, way.fingerprint, offer->numerics, std::move(*row)};
}

status compare(const sample& expected, const std::vector<float>& row, const std::string& numerics) {
  double difference = 0;
  double size = 0;
  for (std::size_t at = 0; at < row.size(); ++at) {
    difference += std::pow(double{row[at]} - expected.row[at], 2);
    size += std::pow(double{expected.row[at]}, 2);
  }
  const auto most = expected.numerics.ends_with("/int4") ? max_int4_difference : max_difference;
  if (!(difference <= most * most * size))
    return fail(errc::stale_handle,
                "it is refused: it has other weights for expert {} of layer {}, whose result "
                "differs from a host's by {:.0f}%",
                expected.id.index, expected.id.layer, 100 * std::sqrt(difference / size));
  if (covers(compare_numerics(numerics, expected.numerics), dtype::f32) && row != expected.row)
    return fail(errc::stale_handle, "it is refused: it does not give the bits of {}",
                quote(numerics));
  return {};
}

class grpc_worker final : public foreign_worker {
public:
  explicit grpc_worker(worker_address address) : address_(std::move(address)) {}

  result<std::shared_ptr<transport>> connect(const route_table& table) override {
    if (table.model.hidden == 0)
      return fail(errc::unreachable,
                  "a gRPC worker does not describe its model, so a Towpath host must be reached");
    TOWPATH_TRY(ids, choose_experts(table.model, address_.selection));
    if (ids.empty())
      return fail(errc::invalid_argument, "its address gives it no experts");
    // First, so that a worker that is down now can be compared when the hosts are.
    TOWPATH_TRY(expected, samples_for(table, ids));
    auto named = address_;
    named.model = named.model.empty() ? table.model.name : named.model;
    const auto deadline = steady_clock::now() + longest_step;
    TOWPATH_TRY(channel, worker_channel::connect(named, deadline));
    const auto try_out = [&](expert_id id) -> result<std::vector<float>> {
      auto row = await_row(table.model.hidden, deadline, [&](const auto& done) {
        return channel->compute(test_request(table.model.hidden, id, 0), done);
      });
      if (row)
        return row;
      return about(fmt::format("a test of expert {} of layer {} of {} failed", id.index, id.layer,
                               quote(named.model)),
                   row.error());
    };
    if (expected.empty())
      TOWPATH_CHECK(try_out(ids.front()));
    catalogue offer{table.model, address_.numerics};
    for (const auto id : ids)
      offer.experts.push_back({id});
    for (const auto& each : expected) {
      TOWPATH_TRY(row, try_out(each.id));
      TOWPATH_CHECK(compare(each, row, address_.numerics));
      std::ranges::find(offer.experts, each.id, &held_expert::id)->fingerprint = each.fingerprint;
    }
    channel->offer(offer);
    return std::shared_ptr<transport>{channel};
  }

private:
  /// Empty if no host has ever had any of `ids`.
  result<std::vector<sample>> samples_for(const route_table& table, std::vector<expert_id> ids) {
    const std::lock_guard lock{mutex_};
    const auto is_current = [&table](const sample& each) {
      const auto* way = table.find(each.id);
      return way != nullptr && way->fingerprint == each.fingerprint;
    };
    if (!samples_.empty() && std::ranges::all_of(samples_, is_current))
      return samples_;
    std::erase_if(ids, [&table](expert_id id) { return table.find(id)->fingerprint == 0; });
    if (std::erase_if(ids, [&](expert_id id) { return host_of(*table.find(id)) == nullptr; }) !=
            0 &&
        ids.empty())
      return fail(errc::unreachable, "no host of its experts is up to compare its weights with");
    std::vector<sample> taken;
    const auto deadline = steady_clock::now() + longest_step;
    const auto count = std::min(ids.size(), max_samples);
    for (std::size_t at = 0; at < count; ++at) {
      const auto spread = at * (ids.size() - 1) / std::max<std::size_t>(count - 1, 1);
      TOWPATH_TRY(next, take_sample(table, ids[spread], deadline));
      taken.push_back(std::move(next));
    }
    return samples_ = std::move(taken);
  }

  worker_address address_;
  std::mutex mutex_;
  std::vector<sample> samples_;
};

} // namespace

result<std::shared_ptr<foreign_worker>> make_grpc_worker(const std::string& address) {
  auto parsed = worker_address::parse(address);
  if (!parsed)
    return about(quote(address), parsed.error());
  return std::make_shared<grpc_worker>(std::move(*parsed));
}

} // namespace towpath::detail::experts
