#include <towpath/python/bindings/pending_call.hpp>

#include <thread>

namespace towpath::python {
namespace {

/// About what a peer's event loop needs to wake and to answer. Sleeping would add as much again.
constexpr duration linger_time = std::chrono::microseconds{100};
/// A larger call takes longer than that anyway.
constexpr std::uint64_t max_linger_bytes = 256 << 10;
constexpr unsigned max_lingers_skipped = 256;
/// A task whose calls all end at once must not keep its loop to itself.
constexpr unsigned max_awaits_without_turn = 32;

/// Each time in a row that polling is in vain, it is left out for twice as many waits. So a peer
/// that is slow, or that is on the same loop and cannot run meanwhile, costs next to nothing.
struct linger_record {
  unsigned penalty = 0;
  unsigned to_skip = 0;
};

// The GIL guards these. There is a record for each `call_kind`.
std::array<linger_record, 3> records;
unsigned awaits_without_turn = 0;

python_function python_checkpoint{"towpath._waiting", "checkpoint"};

bool poll(const pending_call& call, relay_operation& operation, relay_step step) {
  return operation.completion().reached(step) ||
         (call.kind != call_kind::other && operation.wait_for(step, {}));
}

bool poll_for_a_moment(const pending_call& call, relay_step step) {
  auto& record = records.at(static_cast<std::size_t>(call.kind));
  if (record.to_skip != 0) {
    --record.to_skip;
    return false;
  }
  const bool reached = without_gil([&, operation = call.operation.get()] {
    for (const auto limit = steady_clock::now() + linger_time; !poll(call, *operation, step);) {
      if (steady_clock::now() >= limit)
        return false;
      if (call.attend && call.attend({}))
        continue;
      // The peer may be waiting for this very core.
      std::this_thread::yield();
    }
    return true;
  });
  record.penalty = reached ? 0 : std::clamp(2 * record.penalty, 1U, max_lingers_skipped);
  record.to_skip = record.penalty;
  return reached;
}

/// Runs signal handlers, and takes an exception that another thread has set for this one. If that
/// raises, the exception stays set and this returns true.
bool is_interrupted() {
  return park_if_ended([checkpoint = python_checkpoint.get()] {
    return PyErr_CheckSignals() != 0 ||
           !nb::steal(PyObject_CallNoArgs(checkpoint.ptr())).is_valid();
  });
}

} // namespace

bool has_reached(pending_call& call, relay_step step) {
  const bool reached = poll(call, *call.operation.get(), step);
  if (reached)
    let_go(call);
  return reached;
}

void end(pending_call& call) {
  if (!call.operation.is_inherited())
    without_gil([operation = call.operation.get()] {
      operation->cancel();
      while (!operation->wait_for(relay_step::ended, wait_slice)) {
      }
    });
  let_go(call);
}

void block(pending_call& call, relay_step step, std::optional<duration> timeout) {
  for (auto operation = call.operation.get(); !operation->completion().reached(step);
       operation = call.operation.get()) {
    const bool reached = without_gil([&] {
      if (timeout)
        operation->set_timeout(*std::exchange(timeout, {}));
      return (!call.attend || call.attend(wait_slice)) && operation->wait_for(step, wait_slice);
    });
    // A put that is admitted goes on, and nobody would have it if Python raised a moment later.
    if (reached && step == relay_step::ended)
      return;
    if (is_interrupted()) {
      nb::python_error interruption;
      end(call);
      throw std::move(interruption);
    }
  }
}

bool is_there_in_this_turn(pending_call& call, relay_step step) {
  if (step != relay_step::ended)
    return has_reached(call, step);
  if (awaits_without_turn >= max_awaits_without_turn || !has_reached(call, step))
    return false;
  ++awaits_without_turn;
  return true;
}

bool linger(pending_call& call, relay_step step) {
  if (step != relay_step::ended)
    return has_reached(call, step);
  if (++awaits_without_turn <= max_awaits_without_turn &&
      (has_reached(call, step) ||
       (call.bytes <= max_linger_bytes && poll_for_a_moment(call, step))))
    return true;
  awaits_without_turn = 0;
  return false;
}

void check(pending_call& call) {
  const auto outcome = call.operation.get()->completion().outcome();
  let_go(call);
  drop_some_ended();
  unwrap(outcome);
}

} // namespace towpath::python
