#pragma once

#include <towpath/client/relay.hpp>
#include <towpath/core/os/mapping.hpp>
#include <towpath/core/units.hpp>
#include <towpath/messages/frame.hpp>

#include <sys/types.h>

namespace towpath::cli {

inline constexpr std::uint64_t relay_tensor_bytes = 64 * mib;
inline constexpr std::uint64_t relay_small_bytes = 4 * kib;

/// Enough that no tensor is still in a cache when its turn comes again.
inline constexpr std::size_t relay_tensor_count = 8;

/// What a sender whose device is a GPU has there.
inline constexpr std::uint64_t relay_gpu_bytes = gib;

enum class source_kind { arena, ordinary, strided, small };

/// The sending stage of `bench relay`, in a second process. It is told what to do through shared
/// memory, which adds under a microsecond to a transfer.
class relay_sender {
public:
  static result<std::unique_ptr<relay_sender>> start(const relay_options& options);

  relay_sender() = default;
  relay_sender(const relay_sender&) = delete;
  relay_sender& operator=(const relay_sender&) = delete;
  ~relay_sender();

  pid_t pid() const { return pid_; }

  /// Tensor `index` holds `pattern{index}`, or the start of it.
  result<relay_metadata> put(source_kind kind, std::size_t index);

  /// All of its tensor on the GPU, which holds `pattern{0}`, or the first `relay_tensor_bytes`.
  result<relay_metadata> put_from_gpu(bool whole);

  /// Waits until the last put has completed.
  status completion();

  status put_and_abort();

  /// A ticket to a shm channel that echoes its frames.
  result<channel_ticket> echo_ticket();

  struct mailbox;

private:
  result<std::string> ask(int order);
  result<std::string> answer();

  mapping shared_;
  mailbox* box_ = nullptr;
  std::uint32_t answers_ = 0;
  pid_t pid_ = -1;
};

} // namespace towpath::cli
