#pragma once

#include <towpath/experts/grpc/rpc.hpp>

#include <grpc/grpc.h>
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>

#include <span>
#include <vector>

// clang-format off
#define TOWPATH_GRPC_FUNCTIONS(each)                                                               \
  each(init) each(completion_queue_create_for_next) each(completion_queue_next)                    \
  each(slice_new_with_user_data) each(slice_from_copied_buffer) each(slice_unref)                  \
  each(raw_byte_buffer_create) each(byte_buffer_destroy) each(metadata_array_destroy)              \
  each(call_start_batch) each(call_cancel_with_status) each(call_unref)                            \
  each(insecure_credentials_create) each(channel_create_from_fd) each(channel_create_call)         \
  each(channel_destroy) each(insecure_server_credentials_create) each(server_create)               \
  each(server_register_completion_queue) each(server_start) each(server_add_channel_from_fd)       \
  each(server_request_call) each(server_shutdown_and_notify) each(server_cancel_all_calls)         \
  each(server_destroy) each(resource_quota_create) each(resource_quota_resize)                     \
  each(resource_quota_arg_vtable) each(resource_quota_unref)
// clang-format on

namespace towpath::detail::experts::rpc {

/// gRPC's C library, which is loaded and started on first use, and then stays.
struct library {
  static result<const library*> load();

#define TOWPATH_DECLARE(name) decltype(&::grpc_##name) name; // NOLINT(bugprone-macro-parentheses)
  TOWPATH_GRPC_FUNCTIONS(TOWPATH_DECLARE)
#undef TOWPATH_DECLARE

  /// Its tags come from `tag_for`.
  grpc_completion_queue* queue;
  grpc_channel_credentials* client_credentials;
  grpc_server_credentials* server_credentials;
};

/// A tag that runs `done` once, with whether the operation succeeded.
void* tag_for(std::function<void(bool)> done);

/// What operations on one call send and receive, which must live until they have completed.
class batch {
public:
  explicit batch(const library& api) : api_(api) {}
  batch(const batch&) = delete;
  batch& operator=(const batch&) = delete;
  ~batch();

  /// A copy that lives as long as the batch.
  grpc_slice keep(std::string_view text);

  grpc_op& add(grpc_op_type type) { return operations_.emplace_back(grpc_op{.op = type}); }
  void send_metadata(const metadata& fields);
  void send_message(std::string message);
  void receive_message() { add(GRPC_OP_RECV_MESSAGE).data.recv_message.recv_message = &received_; }

  /// `done` must keep the batch and the call alive.
  void start(grpc_call* call, std::function<void(bool)> done);

  result<std::string> message() const;

  /// For the operations that need them.
  grpc_metadata_array initial{};
  grpc_metadata_array trailing{};
  grpc_status_code code = GRPC_STATUS_UNKNOWN;
  grpc_slice details{};
  int cancelled = 0;

private:
  const library& api_;
  std::vector<grpc_op> operations_;
  std::vector<grpc_slice> slices_;
  std::vector<grpc_metadata> fields_;
  grpc_byte_buffer* sent_ = nullptr;
  grpc_byte_buffer* received_ = nullptr;
};

std::string_view text_of(const grpc_slice& slice);

grpc_arg number_argument(const char* key, std::size_t value);

/// Those that both ends have.
std::vector<grpc_arg> arguments_for(std::size_t max_message_bytes);

} // namespace towpath::detail::experts::rpc
