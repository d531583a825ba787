#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/relay/relay_options.hpp>
#include <towpath/transports/relay_completion.hpp>
#include <towpath/transports/relay_metadata.hpp>

namespace towpath {

/// A put, get, borrow or allocation in flight. It ends exactly once, by its deadline, and then
/// never touches its tensors. Destroying one that has not ended cancels it and waits.
class [[nodiscard]] relay_operation {
public:
  /// How the operation reaches the relay that runs it. Any may be empty.
  struct controls {
    std::function<void()> cancel;
    /// Moves the deadline to this long from now.
    std::function<void(duration)> set_timeout;
    /// Does the relay's work on a waiting thread for a moment, or until its argument is true.
    std::function<void(const std::function<bool()>&)> poll;
  };

  /// For relay types. A failure that is known at once is a completion that has ended.
  explicit relay_operation(std::shared_ptr<relay_completion> completion, controls control = {},
                           relay_metadata metadata = {});

  relay_operation(relay_operation&&) noexcept = default;
  relay_operation& operator=(relay_operation&& other) noexcept;
  ~relay_operation();

  /// A put's, to be sent to its receivers. They may ask before it is admitted.
  const relay_metadata& metadata() const { return metadata_; }

  /// Blocks until a put has its credit, or has failed. This is the relay's back pressure.
  status wait_for_admission();

  /// Blocks until the operation has ended, which it does within `timeout`. A timeout that it was
  /// started with is never extended.
  status wait_for_completion(duration timeout = default_timeout);

  /// Waits for at most `time`, and changes nothing if that passes. Returns whether `step` is
  /// reached.
  bool wait_for(relay_step step, duration time);

  void set_timeout(duration timeout);

  /// Asks it to end soon with `cancelled`. It may still succeed, so wait for the outcome.
  void cancel();

  /// For callbacks, the outcome, and the tensors of a borrow or an allocation.
  relay_completion& completion() const { return *completion_; }

private:
  bool wait_until(relay_step step, time_point deadline);

  std::shared_ptr<relay_completion> completion_;
  controls controls_;
  relay_metadata metadata_;
};

/// Hands tensors to other stages, with no daemon. Thread-safe. Destroying a relay aborts what is in
/// flight. Derive from it, and register a `relay_factory`, to add a type.
class relay {
public:
  virtual ~relay() = default;

  /// Publishes tensors. They must not change until the operation has ended, which is when all
  /// receivers have the data and the credit is back.
  virtual relay_operation put_async(std::vector<tensor_view> tensors,
                                    const put_options& options) = 0;

  /// Fills tensors of the same dtypes and shapes. One of a pair may be flat instead.
  virtual relay_operation get_async(const relay_metadata& metadata,
                                    std::vector<tensor_view> destinations,
                                    const get_options& options) = 0;

  /// Aborts all of a request's operations, and returns once they have ended.
  virtual void cleanup(const std::string& request_id) = 0;

  /// Refuses new operations, gives those in flight `grace` to end, and aborts the rest.
  virtual void close(duration grace) = 0;

  /// Views the sender's pool instead of copying from it. The put completes when they are dropped.
  virtual relay_operation borrow_async(const relay_metadata& metadata, const get_options& options);

  /// A tensor in the pool, which receivers on this machine read fastest. Its contents are
  /// arbitrary.
  virtual relay_operation allocate_async(dtype type, std::vector<std::int64_t> shape,
                                         duration timeout);

  /// How this relay reaches a put's sender, once a get has connected to it.
  virtual result<relay_route> explain(const relay_metadata& metadata);

  virtual relay_stats stats() { return {}; }
};

/// What a backend of the kind "relay" holds. It implements the operation "create".
using relay_factory = std::function<result<std::unique_ptr<relay>>(const relay_options&)>;

/// `name` is "auto", a registered transport such as "shm", "tcp" or "rdma", or a type of one's own.
result<std::unique_ptr<relay>> create_relay(const std::string& name,
                                            const relay_options& options = {});

} // namespace towpath
