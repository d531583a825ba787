#pragma once

#include <towpath/python/bindings/storage_hold.hpp>

namespace towpath::python {

/// How long Ctrl-C can go unnoticed.
inline constexpr duration wait_slice = std::chrono::milliseconds{50};

/// A relay notices the end of a put or get sooner if it is asked. Other calls report their own.
enum class call_kind { other, put, get };

/// Any call in flight. A call on the KV cache is dressed as a relay's. The GIL guards it.
struct pending_call {
  /// These two come first, since destroying the operation waits until it no longer needs them.
  std::vector<tensor> tensors;
  storage_hold hold;
  process_bound<relay_operation> operation;
  /// A KV call's outcome, once it has ended.
  std::function<result<std::size_t>()> count;
  /// Waits for a KV call's end for about this long, and polls and copies for it meanwhile.
  std::function<bool(duration)> attend;
  /// How long a KV call took, which whoever polls for its end cannot tell.
  std::shared_ptr<const std::atomic<double>> seconds;
  call_kind kind = call_kind::other;
  /// At most how much it moves.
  std::uint64_t bytes = UINT64_MAX;
  relay_step uses_tensors_until = relay_step::ended;
  /// Its place among the calls that are kept in flight.
  std::optional<std::size_t> position;
  /// A put's, while a get can find its sources by it.
  std::optional<std::uint64_t> secret;
};

// in_flight.cpp keeps calls and their tensors alive, whether or not anyone waits for them. Nothing
// tells it of an end, which would cost a wake-up. Instead, each use looks at a few of the calls.

/// `object` is the Python object that holds `call`.
void keep_in_flight(pending_call& call, nb::handle object);

/// Drops the call's tensors, if it is done with them. The caller must have a reference to it.
void let_go(pending_call& call);

/// Lets go of some calls that have ended, in constant time for each.
void drop_some_ended();

/// Lets go of all calls that have ended, and of those that a forked child has inherited.
void drop_ended();

/// Lets go of all calls that have ended and have a tensor in this storage, however lately.
void drop_ended_users(nb::handle storage);

/// If this process has the put with that secret in flight, refuses destinations that overlap it.
void check_apart_from_put(const std::vector<tensor>& destinations, std::uint64_t secret);

// waiting.cpp

/// Does not wait.
bool has_reached(pending_call& call, relay_step step);

/// Cancels the call and waits, so that its tensors are the caller's again. A forked child has
/// nothing to end.
void end(pending_call& call);

/// Returns once `step` is reached, after moving the deadline to `timeout` if there is one. Ctrl-C
/// ends the call before it is raised.
void block(pending_call& call, relay_step step, std::optional<duration> timeout = {});

/// As `has_reached`, but false now and then, so that an event loop gets a turn.
bool is_there_in_this_turn(pending_call& call, relay_step step);

/// For an event loop that is about to sleep: polls for a moment, if that has lately paid. False
/// means that the loop is to have a turn, whether or not `step` is reached.
bool linger(pending_call& call, relay_step step);

/// Raises the call's error, after letting go of what has ended.
void check(pending_call& call);

} // namespace towpath::python
