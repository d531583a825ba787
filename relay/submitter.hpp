#pragma once

#include <towpath/relay/orders.hpp>

namespace towpath::detail::relay {

struct environment;

/// An operation that has been started.
struct submission {
  operation_id id = 0;
  std::shared_ptr<relay_completion> completion;
  /// Only a put has it.
  relay_metadata metadata;
};

/// The part of a relay's logic that runs on the caller's thread: it checks a call's arguments,
/// notes how far the caller's GPU stream has come, makes a put's metadata, and posts the order to
/// the `relay_state`. The client API and the public actor both call nothing else. Thread-safe.
///
/// Every completion that it returns ends, even if the relay has stopped.
class submitter : public std::enable_shared_from_this<submitter> {
public:
  using completion_ptr = std::shared_ptr<relay_completion>;

  /// `post` drops the order if the relay has stopped.
  submitter(const environment& world, std::function<void(order&&)> post);

  // These fail only for a bad argument, or if the process is out of memory.
  result<submission> put(std::vector<tensor_view> tensors, const put_options& options,
                         operation_origin origin = {});
  result<submission> get(const relay_metadata& metadata, std::vector<tensor_view> destinations,
                         const get_options& options, operation_origin origin = {});
  result<submission> borrow(const relay_metadata& metadata, const get_options& options,
                            operation_origin origin = {});
  result<submission> allocate(dtype type, std::vector<std::int64_t> shape, duration timeout,
                              operation_origin origin = {});

  void set_timeout(operation_id id, duration timeout) { post_({retime_order{id, timeout}}); }
  void cancel(operation_id id) { post_({cancel_order{id}}); }
  void watch(operation_id id) { post_({watch_order{id}}); }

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
    page_ranges absent;
  };

  result<movers> check_tensors(const std::vector<tensor_view>& tensors, bool written) const;
  bool is_in_pool(const tensor_view& tensor) const;
  status check_receivers(const put_options& options) const;

  template <class Order>
  submission start(Order wanted, std::optional<duration> timeout,
                   completion_ptr completion = std::make_shared<relay_completion>());
  template <class Order>
  completion_ptr ask(Order wanted);

  std::function<void(order&&)> post_;
  /// The start of every put's metadata.
  relay_metadata identity_;
  std::function<std::uint64_t(std::uint64_t)> new_secret_;
  std::span<const std::byte> pool_;
  std::shared_ptr<gpu::port> gpu_;
  std::uint32_t world_size_;
  bool checks_pages_;
  std::atomic<operation_id> last_id_{0};
};

} // namespace towpath::detail::relay
