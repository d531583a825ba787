#include <towpath/transports/nccl/link.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/version.hpp>
#include <towpath/transports/staging.hpp>

namespace towpath::nccl {
namespace {

using namespace std::chrono_literals;

constexpr std::uint16_t protocol_version = 1;
constexpr duration longest_start = 30s;

// A send that waits for its receiver also holds up the engine's waits for the whole GPU.
constexpr duration longest_send = 5s;

// Aborting costs a new communicator, so a piece that is under way gets this long to end.
constexpr duration grace = 100ms;

enum class verb : std::uint8_t { connect = 1, want = 2, answer = 3 };

error no_answer() {
  return fail(errc::io, "the sender does not answer");
}

} // namespace

struct link::message {
  verb wanted{};
  std::uint64_t region = 0;
  byte_range range;
  byte_buffer id;
  error failure{errc{}};

  template <class Visitor, class Self>
  static void visit(Visitor& fields, Self& m) {
    fields(m.wanted, m.region, m.range, m.id, m.failure.code, m.failure.message);
  }
};

exposure link::expose(const tensor_view& tensor) {
  const auto entry = std::make_shared<exposed_tensor>();
  entry->tensor = tensor;
  const std::lock_guard lock{mutex_};
  exposed_.emplace(++last_region_, entry);
  const auto withdraw = [owner = weak_from_this(), entry, region = last_region_](void*) {
    if (const auto alive = owner.lock()) {
      const std::lock_guard erasing{alive->mutex_};
      alive->exposed_.erase(region);
    }
    const std::lock_guard unread{entry->reading};
    entry->tensor.reset();
  };
  return {{last_region_, 0, tensor.type, tensor.shape, tensor.strides, {std::byte{1}}},
          {nullptr, withdraw}};
}

std::function<void()> link::on_notice(const byte_buffer& payload) {
  wire_reader read{payload};
  std::uint16_t version = 0;
  message got;
  read(version);
  message::visit(read, got);
  if (const auto spoken = check_version("nccl", version, protocol_version); !spoken) {
    channels_.close(channel_, spoken.error());
  } else if (!read.complete() || dialed_ != (got.wanted == verb::answer) ||
             (!dialed_ && asked_.exchange(true))) {
    channels_.close(channel_, fail(errc::protocol, "an nccl frame is malformed or out of turn"));
  } else if (dialed_) {
    const std::lock_guard lock{mutex_};
    answer_ = got.failure.code == errc{} ? status{} : got.failure;
  } else {
    return [self = shared_from_this(), got] { self->serve(got); };
  }
  return {};
}

void link::release() {
  const std::lock_guard turn{turn_};
  pair_ = nullptr;
}

void link::serve(const message& got) {
  const std::lock_guard turn{turn_};
  const auto prepared = got.wanted == verb::connect ? accept(got) : gather(got);
  asked_ = false;
  auto outcome =
      tell({.wanted = verb::answer, .failure = prepared ? error{errc{}} : prepared.error()});
  if (outcome && prepared && got.wanted != verb::connect)
    outcome = pair_->send(got.range.size(), closed_or_after(longest_send));
  if (!outcome)
    abort(outcome.error());
}

status link::accept(const message& got) {
  TOWPATH_TRY(fresh, gpu_pair::start(own_, got.id, 0));
  TOWPATH_CHECK(fresh->wait_until_ready(closed_or_after(longest_start)));
  pair_ = std::move(fresh);
  return {};
}

status link::gather(const message& got) {
  std::unique_lock lock{mutex_};
  const auto found = exposed_.find(got.region);
  const auto entry = found != exposed_.end() ? found->second : std::make_shared<exposed_tensor>();
  lock.unlock();
  const std::lock_guard reading{entry->reading};
  if (!entry->tensor || !pair_)
    return fail(errc::stale_handle, "the tensor is not exposed");
  const auto& tensor = *entry->tensor;
  if (got.range.begin >= got.range.end || got.range.end > tensor.bytes() ||
      got.range.size() > gpu_pair::buffer_bytes)
    return fail(errc::protocol, "the range lies outside the tensor");
  return gpu::copy_directly(own_, gpu::window_on(own_, tensor, got.range.begin, pair_->buffer()),
                            tensor, got.range);
}

status link::pull(const pull_request& request, const gpu::stop_check& stopped) {
  if (gpu::holds(request.destination) && request.destination.device != own_.id())
    return fail(errc::not_implemented, "the destination is not on the relay's own GPU");
  for (std::size_t index = 0; index < request.range.pieces(gpu_pair::buffer_bytes); ++index) {
    std::unique_lock turn{turn_, std::defer_lock};
    TOWPATH_CHECK(gpu::poll([&turn] { return turn.try_lock(); }, stopped));
    if (closed_ || (stopped && stopped()))
      return fail(errc::io, "the transfer was stopped, or its channel has closed");
    TOWPATH_CHECK(connect(stopped));
    const auto piece = request.range.piece(index, gpu_pair::buffer_bytes);
    TOWPATH_CHECK(receive({verb::want, request.source.region, piece}, stopped));
    const auto arrived = gpu::window_on(own_, request.destination, piece.begin, pair_->buffer());
    TOWPATH_CHECK(gpu::copy_range(own_, request.destination, arrived, piece, request.kernels));
  }
  return {};
}

/// A pull that is stopped leaves the start-up to go on for the next.
status link::connect(const gpu::stop_check& stopped) {
  if (connected_ || !refusal_)
    return refusal_;
  const auto give_up = [&] { return closed_ || (stopped && stopped()); };
  auto outcome = [&]() -> status {
    if (!pair_) {
      TOWPATH_TRY(id, own_.hardware().new_communicator_id());
      TOWPATH_TRY(fresh, gpu_pair::start(own_, id, 1));
      pair_ = std::move(fresh);
      forget_answer();
      TOWPATH_CHECK(tell({.wanted = verb::connect, .id = id}));
    }
    const auto answer = await_answer(give_up).value_or(no_answer());
    return answer ? pair_->wait_until_ready(give_up) : answer;
  }();
  connected_ = bool{outcome};
  if (outcome || give_up())
    return outcome;
  pair_ = nullptr;
  const auto words = "NCCL cannot connect the two GPUs: " + outcome.error().message;
  if (outcome.error().code == errc::out_of_memory)
    return error{stage_this_time, words};
  return refusal_ = error{errc::not_implemented, words};
}

status link::receive(const message& wanted, const gpu::stop_check& stopped) {
  auto limit = never;
  const auto give_up = [&] {
    if (limit == never && stopped && stopped())
      limit = steady_clock::now() + grace;
    return closed_ || steady_clock::now() > limit;
  };
  forget_answer();
  TOWPATH_CHECK(tell(wanted));
  const auto answer = await_answer(give_up);
  if (answer && !*answer)
    return *answer;
  const auto outcome = answer ? pair_->receive(wanted.range.size(), give_up) : no_answer();
  return outcome ? outcome : abort(outcome.error());
}

void link::forget_answer() {
  const std::lock_guard lock{mutex_};
  answer_.reset();
}

/// Nothing if it gave up first.
std::optional<status> link::await_answer(const gpu::stop_check& give_up) {
  std::optional<status> got;
  const auto has_come = [&] {
    const std::lock_guard lock{mutex_};
    return (got = answer_).has_value();
  };
  return gpu::poll(has_come, give_up) ? got : std::nullopt;
}

status link::tell(const message& content) {
  wire_writer write;
  write(protocol_version);
  message::visit(write, content);
  return channels_.send(channel_, {frame_kind::notice, own_call, write.take()});
}

/// A broken communicator takes its channel along, so that both ends start afresh.
error link::abort(const error& cause) {
  closed_ = true;
  pair_ = nullptr;
  auto reason = fail(errc::io, "an NCCL transfer was aborted: {}", cause.message);
  channels_.close(channel_, reason);
  return reason;
}

gpu::stop_check link::closed_or_after(duration time) const {
  return
      [this, limit = steady_clock::now() + time] { return closed_ || steady_clock::now() > limit; };
}

} // namespace towpath::nccl
