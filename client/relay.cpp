#include <towpath/client/relay.hpp>

#include <towpath/client/relay_types.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/os/process_setup.hpp>

#include <thread>

namespace towpath {
namespace {

constexpr std::uint64_t max_polled_bytes = std::uint64_t{2} << 20U;

// No poll lasts this long, so a longer wait need not look at the clock while it polls.
constexpr duration long_wait = std::chrono::milliseconds{2};

/// Long enough for a slow copy.
duration time_to_poll(std::uint64_t put_bytes) {
  return std::chrono::microseconds{put_bytes <= max_polled_bytes ? put_bytes / 3000 : 0};
}

} // namespace

relay_operation::relay_operation(std::shared_ptr<relay_completion> completion, controls control,
                                 relay_metadata metadata)
    : completion_(std::move(completion)), controls_(std::move(control)),
      metadata_(std::move(metadata)) {}

relay_operation& relay_operation::operator=(relay_operation&& other) noexcept {
  relay_operation incoming{std::move(other)};
  std::swap(completion_, incoming.completion_);
  std::swap(controls_, incoming.controls_);
  std::swap(metadata_, incoming.metadata_);
  return *this;
}

relay_operation::~relay_operation() {
  if (!completion_)
    return;
  cancel();
  wait_until(relay_step::ended, never);
}

status relay_operation::wait_for_admission() {
  wait_until(relay_step::admitted, never);
  return completion_->outcome();
}

status relay_operation::wait_for_completion(duration timeout) {
  set_timeout(timeout);
  wait_until(relay_step::ended, never);
  return completion_->outcome();
}

bool relay_operation::wait_for(relay_step step, duration time) {
  return wait_until(step, deadline_after(steady_clock::now(), time));
}

void relay_operation::set_timeout(duration timeout) {
  if (controls_.set_timeout && !completion_->reached(relay_step::ended))
    controls_.set_timeout(timeout);
}

void relay_operation::cancel() {
  if (controls_.cancel && !completion_->reached(relay_step::ended))
    controls_.cancel();
}

bool relay_operation::wait_until(relay_step step, time_point deadline) {
  const auto there = [&] { return completion_->reached(step); };
  if (there())
    return true;
  // A put that is soon read is worth polling for: its receiver then waits for no thread to wake.
  const auto start = steady_clock::now();
  const auto limit = std::min(deadline, start + time_to_poll(metadata_.bytes()));
  const bool is_brief = deadline - start < long_wait;
  const std::function<bool()> done = [&] {
    return there() || (is_brief && steady_clock::now() >= deadline);
  };
  while (controls_.poll) {
    controls_.poll(done);
    if (there() || steady_clock::now() >= limit)
      break;
    std::this_thread::yield();
  }
  return there() || (!done() && completion_->wait_until(step, deadline));
}

relay_operation failed_operation(const error& reason) {
  auto completion = std::make_shared<relay_completion>();
  completion->end(reason);
  return relay_operation{std::move(completion)};
}

relay_operation relay::borrow_async(const relay_metadata&, const get_options&) {
  return failed_operation(fail(errc::not_implemented, "this type of relay lends no views"));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): relay types keep the shape.
relay_operation relay::allocate_async(dtype, std::vector<std::int64_t>, duration) {
  return failed_operation(fail(errc::not_implemented, "this type of relay has no pool"));
}

result<relay_route> relay::explain(const relay_metadata&) {
  return fail(errc::not_implemented, "this type of relay does not explain its routes");
}

result<std::unique_ptr<relay>> create_relay(const std::string& name, const relay_options& options) {
  return guarded_open([&]() -> result<std::unique_ptr<relay>> {
    TOWPATH_TRY(make, find_relay_type(name, options));
    return make(options);
  });
}

} // namespace towpath
