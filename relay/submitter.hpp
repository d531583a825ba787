#pragma once

#include <towpath/relay/slot_receiver.hpp>
#include <towpath/relay/slot_sender.hpp>

namespace towpath::detail::relay {

struct environment;

/// What a relay's state shares with its callers' threads.
struct slot_ends {
  std::shared_ptr<slot_sender> sender;
  std::shared_ptr<slot_receiver> receiver;
};

/// An operation that has been started.
struct submission {
  operation_id id = 0;
  std::shared_ptr<relay_completion> completion;
  /// Only a put has it.
  relay_metadata metadata;
};

/// The part of a relay's logic that runs on the caller's thread: it checks a call's arguments,
/// notes how far the caller's GPU stream has come, makes a put's metadata, and posts the order to
/// the `relay_state` unless a slot makes that needless. The client API and the public actor both
/// call nothing else. Thread-safe.
///
/// Every completion that it returns ends, even if the relay has stopped.
class submitter : public std::enable_shared_from_this<submitter> {
public:
  using completion_ptr = std::shared_ptr<relay_completion>;

  /// `post` drops the order if the relay has stopped.
  submitter(const environment& world, slot_ends slots, std::function<void(order&&)> post);

  // These fail only for a bad argument, or if the process is out of memory.
  result<submission> put(std::vector<tensor_view> tensors, const put_options& options,
                         operation_origin origin = {});
  result<submission> get(const relay_metadata& metadata, std::vector<tensor_view> destinations,
                         const get_options& options, operation_origin origin = {});
  result<submission> borrow(const relay_metadata& metadata, const get_options& options,
                            operation_origin origin = {});
  result<submission> allocate(dtype type, std::vector<std::int64_t> shape, duration timeout,
                              operation_origin origin = {});

  void set_timeout(operation_id id, duration timeout);
  void cancel(operation_id id) { post_({cancel_order{id}}); }
  void watch(operation_id id) { post_({watch_order{id}}); }

  /// Whether the operation is a put that a receiver has finished with in its slot. The caller must
  /// keep the arena alive.
  bool is_finished(operation_id id) const { return slots_.sender->slots().state(id).is_finished(); }

  /// See `slot_sender`.
  bool stage_more(operation_id id) { return slots_.sender->stage_more(id); }

  /// Ends such a put, at once unless the state is busy.
  void collect(operation_id id);

  // See the orders of these names.
  completion_ptr cancel_actor(std::uint64_t actor, std::optional<std::uint64_t> tag);
  completion_ptr cleanup(std::string request_id);
  completion_ptr close(duration grace);
  completion_ptr report(relay_metadata about, std::shared_ptr<relay_report> into);

private:
  /// What moves an operation's tensors.
  struct movers {
    copy_kernels kernels{};
    gpu::access gpu;
  };

  result<movers> check_tensors(const std::vector<tensor_view>& tensors, bool written) const;
  page_ranges find_absent(const std::vector<tensor_view>& tensors) const;
  status check_receivers(const put_options& options) const;

  template <class Order>
  submission start(Order wanted);
  template <class Order>
  completion_ptr ask(Order wanted);

  std::function<void(order&&)> post_;
  slot_ends slots_;
  /// The start of every put's metadata.
  relay_metadata identity_;
  std::function<std::uint64_t(std::uint64_t)> new_secret_;
  std::shared_ptr<gpu::port> gpu_;
  std::uint32_t world_size_;
  bool checks_pages_;
  std::atomic<operation_id> last_id_{0};
};

} // namespace towpath::detail::relay
