#include <towpath/experts/grpc/library.hpp>

#include <towpath/core/log.hpp>
#include <towpath/core/os/shared_library.hpp>
#include <towpath/core/os/thread.hpp>

#include <grpc/compression.h>
#include <grpc/support/log.h>

#include <unistd.h>

namespace towpath::detail::experts::rpc {
namespace {

using completion = std::function<void(bool)>;

void run_completions(const library& api) {
  for (;;) {
    const auto event =
        api.completion_queue_next(api.queue, {INT64_MAX, 0, GPR_CLOCK_MONOTONIC}, nullptr);
    if (event.type != GRPC_OP_COMPLETE)
      continue;
    const std::unique_ptr<completion> done{static_cast<completion*>(event.tag)};
    (*done)(event.success != 0);
  }
}

result<library> open_library() {
  const signals_blocked inherited;
  shared_library file{TOWPATH_GRPC_LIBRARY};
  library api{};
#define TOWPATH_BIND(name) api.name = file.find("grpc_" #name);
  TOWPATH_GRPC_FUNCTIONS(TOWPATH_BIND)
#undef TOWPATH_BIND
  decltype(&::gpr_set_log_function) set_log_function = file.find("gpr_set_log_function");
  TOWPATH_CHECK(file.check());
  // Anyone who reaches the port can make it complain.
  set_log_function(
      [](gpr_log_func_args* line) { log(log_level::debug, "gRPC: {}", line->message); });
  api.init();
  api.queue = api.completion_queue_create_for_next(nullptr);
  api.client_credentials = api.insecure_credentials_create();
  api.server_credentials = api.insecure_server_credentials_create();
  start_thread("towpath-grpc", [api] { run_completions(api); }).detach();
  return api;
}

} // namespace

std::optional<std::string> why_missing() {
  // NOLINTBEGIN(concurrency-mt-unsafe): glibc keeps these errors for each thread
  static const bool found = [] {
    ::dlerror();
    // A file that exists and is not loaded gives neither a handle nor an error.
    return ::dlopen(TOWPATH_GRPC_LIBRARY, RTLD_LAZY | RTLD_NOLOAD) != nullptr ||
           ::dlerror() == nullptr;
  }();
  // NOLINTEND(concurrency-mt-unsafe)
  if (found)
    return std::nullopt;
  return TOWPATH_GRPC_LIBRARY " is not installed";
}

result<const library*> library::load() {
  static const auto owner = ::getpid();
  if (owner != ::getpid())
    return fail(errc::no_capable_backend,
                "gRPC was in use before this process was forked; start it with spawn instead");
  // Never destroyed, since handlers may run while the process exits.
  static const auto& loaded = *new result<library>{open_library()};
  TOWPATH_CHECK(loaded);
  return &*loaded;
}

void* tag_for(std::function<void(bool)> done) {
  return new completion{std::move(done)};
}

batch::~batch() {
  api_.byte_buffer_destroy(sent_);
  api_.byte_buffer_destroy(received_);
  api_.metadata_array_destroy(&initial);
  api_.metadata_array_destroy(&trailing);
  api_.slice_unref(details);
  for (const auto& each : slices_)
    api_.slice_unref(each);
}

grpc_slice batch::keep(std::string_view text) {
  return slices_.emplace_back(api_.slice_from_copied_buffer(text.data(), text.size()));
}

void batch::send_metadata(const metadata& fields) {
  for (const auto& [key, value] : fields)
    if (!value.empty())
      fields_.push_back({keep(key), keep(value)});
  add(GRPC_OP_SEND_INITIAL_METADATA).data.send_initial_metadata = {fields_.size(), fields_.data()};
}

void batch::send_message(std::string message) {
  auto* owner = new std::string{std::move(message)};
  auto& slice = slices_.emplace_back(api_.slice_new_with_user_data(
      owner->data(), owner->size(), [](void* held) { delete static_cast<std::string*>(held); },
      owner));
  sent_ = api_.raw_byte_buffer_create(&slice, 1);
  add(GRPC_OP_SEND_MESSAGE).data.send_message.send_message = sent_;
}

void batch::start(grpc_call* call, std::function<void(bool)> done) {
  auto* tag = tag_for(std::move(done));
  if (api_.call_start_batch(call, operations_.data(), operations_.size(), tag, nullptr) ==
      GRPC_CALL_OK)
    return;
  const std::unique_ptr<completion> refused{static_cast<completion*>(tag)};
  api_.call_cancel_with_status(call, GRPC_STATUS_INTERNAL, "gRPC refused an operation", nullptr);
  (*refused)(false);
}

result<std::string> batch::message() const {
  if (received_ == nullptr)
    return fail(errc::protocol, "the call has no message");
  if (received_->data.raw.compression != GRPC_COMPRESS_NONE)
    return fail(errc::not_implemented, "the message is compressed; send it plain");
  const auto& pieces = received_->data.raw.slice_buffer;
  std::string whole;
  whole.reserve(pieces.length);
  for (const auto& each : std::span{pieces.slices, pieces.count})
    whole += text_of(each);
  return whole;
}

std::string_view text_of(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

grpc_arg number_argument(const char* key, std::size_t value) {
  return {GRPC_ARG_INTEGER, const_cast<char*>(key), {.integer = static_cast<int>(value)}};
}

std::vector<grpc_arg> arguments_for(std::size_t max_message_bytes) {
  // The library inflates a message before it checks the size, so none may be compressed.
  return {number_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, max_message_bytes),
          number_argument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1),
          number_argument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0),
          number_argument(GRPC_ARG_ENABLE_CHANNELZ, 0)};
}

} // namespace towpath::detail::experts::rpc
