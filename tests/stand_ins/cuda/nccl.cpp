// NCCL, for two ranks that do not block. Bytes pass through a memfd that the unique id names. As
// with the real one, a rank hears nothing of its peer's death, and goes on waiting.

#include "streams.hpp"

#include <fmt/core.h>
#include <nccl.h>

#include <atomic>

#include <fcntl.h>
#include <sys/mman.h>

namespace towpath::stand_in {
namespace {

struct meeting_place {
  struct member {
    std::atomic<bool> joined;
    std::size_t host;
    int gpu;
    /// Of the piece that this rank has sent. The peer sets it back to zero.
    std::atomic<std::size_t> filled;
    /// Of the send that the piece belongs to.
    std::size_t total;
    std::array<std::byte, 4 << 20> piece;
  };

  std::array<member, 2> ranks;
};

struct communicator {
  CUcontext owner;
  int rank;
  /// The maker of the id keeps the file open for its peer.
  unique_fd file;
  std::shared_ptr<meeting_place> place;
  bool connected = false;
  bool aborted = false;
  /// A send or receive that has been called, and is not on its stream yet.
  std::function<void()> pending;
  /// How often the communicator must still be asked before that is queued.
  int delay = 0;

  meeting_place::member& own() const { return place->ranks.at(rank); }
  meeting_place::member& peer() const { return place->ranks.at(1 - rank); }
};

auto& communicators = *new handle_table<communicator>;

/// By the id, which is a path.
auto& unused_ids = *new std::map<std::string, unique_fd>;

thread_local const char* last_error = "";

ncclResult_t nccl_call(std::string_view function, const std::function<void()>& body) {
  const auto outcome = call(function, needs::context, body);
  return outcome == CUDA_SUCCESS                  ? ncclSuccess
         : outcome == CUDA_ERROR_OPERATING_SYSTEM ? ncclSystemError
         : is_broken()                            ? ncclUnhandledCudaError
                                                  : ncclInvalidArgument;
}

/// Moves the next piece if the peer is ready for that, and returns its size.
std::size_t send_piece(const communicator& end, const std::byte* rest, std::size_t left,
                       std::size_t total) {
  auto& out = end.own();
  if (out.filled != 0)
    return 0;
  const auto size = std::min(left, out.piece.size());
  std::memcpy(out.piece.data(), rest, size);
  out.total = total;
  return out.filled = size;
}

std::size_t receive_piece(const communicator& end, std::byte* rest, std::size_t total) {
  auto& in = end.peer();
  const std::size_t size = in.filled;
  if (size == 0)
    return 0;
  require(in.total == total, CUDA_ERROR_ILLEGAL_ADDRESS, "a receive's size is not its send's");
  std::memcpy(rest, in.piece.data(), size);
  in.filled = 0;
  return size;
}

ncclResult_t start_transfer(std::string_view function, bool sends, address start, std::size_t size,
                            ncclDataType_t type, int peer, ncclComm_t handle, CUstream on) {
  const auto outcome = nccl_call(function, [&] {
    const auto end = communicators.at(handle);
    const auto stream = stream_at(on);
    require(end->connected && !end->pending, CUDA_ERROR_INVALID_VALUE,
            "the communicator's last call is still in progress");
    require(type == ncclUint8 && peer == 1 - end->rank && stream->owner == end->owner,
            CUDA_ERROR_INVALID_VALUE, "the type, the peer or the stream's GPU is wrong");
    end->delay = 3;
    end->pending = [=] {
      enqueue(*stream, [=, done = std::size_t{0}](memory_view& memory) mutable {
        if (end->aborted)
          return true;
        auto* rest = memory.reach(start, size) + done;
        if (done < size)
          done +=
              sends ? send_piece(*end, rest, size - done, size) : receive_piece(*end, rest, size);
        return done == size && (!sends || end->own().filled == 0);
      });
    };
  });
  return outcome == ncclSuccess ? ncclInProgress : outcome;
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

const char* ncclGetErrorString(ncclResult_t outcome) {
  return outcome == ncclInvalidUsage ? "invalid usage" : "the stand-in has refused";
}

const char* ncclGetLastError(ncclComm_t) {
  return last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] {
    unique_fd file{::memfd_create("nccl", MFD_CLOEXEC)};
    decline_if(::ftruncate(file.get(), sizeof(meeting_place)) != 0, CUDA_ERROR_OPERATING_SYSTEM);
    *id = {};
    fmt::format_to(id->internal, "/proc/{}/fd/{}", ::getpid(), file.get());
    unused_ids[id->internal] = std::move(file);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const auto outcome = nccl_call(__func__, [&] {
    require(ranks == 2 && (rank == 0 || rank == 1) && config->size == sizeof *config &&
                config->blocking == 0,
            CUDA_ERROR_INVALID_VALUE, "the stand-in has two ranks that do not block");
    const std::string path{id.internal, ::strnlen(id.internal, sizeof id.internal)};
    auto own_id = unused_ids.extract(path);
    auto file =
        own_id ? std::move(own_id.mapped()) : unique_fd{::open(path.c_str(), O_RDWR | O_CLOEXEC)};
    decline_if(::lseek(file.get(), 0, SEEK_END) != sizeof(meeting_place),
               CUDA_ERROR_OPERATING_SYSTEM);
    auto* place =
        ::mmap(nullptr, sizeof(meeting_place), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    decline_if(place == MAP_FAILED, CUDA_ERROR_OPERATING_SYSTEM);
    auto* end = communicators.add(
        {current_context(), rank, std::move(file),
         std::shared_ptr<meeting_place>{static_cast<meeting_place*>(place), [](void* used) {
                                          ::munmap(used, sizeof(meeting_place));
                                        }}});
    const auto* host = std::getenv("NCCL_HOSTID"); // NOLINT(concurrency-mt-unsafe)
    end->own().host = std::hash<std::string_view>{}(host != nullptr ? host : "");
    end->own().gpu = end->owner->gpu;
    end->own().joined = true;
    *made = reinterpret_cast<ncclComm_t>(end);
  });
  return outcome == ncclSuccess ? ncclInProgress : outcome;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return nccl_call(__func__, [&] {
    const auto end = communicators.at(handle);
    *state = ncclInProgress;
    if (end->pending) {
      if (--end->delay == 0)
        std::exchange(end->pending, {})();
      return;
    }
    if (!end->peer().joined)
      return;
    end->connected = end->peer().host != end->own().host || end->peer().gpu != end->own().gpu;
    *state = end->connected ? ncclSuccess : ncclInvalidUsage;
    last_error = end->connected ? "" : "Duplicate GPU detected";
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    const auto end = communicators.remove(handle);
    end->aborted = true;
    end->pending = nullptr;
  });
}

ncclResult_t ncclSend(const void* from, std::size_t size, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return start_transfer(__func__, true, gpu::address_of(from), size, type, peer, handle, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t size, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return start_transfer(__func__, false, gpu::address_of(to), size, type, peer, handle, stream);
}
