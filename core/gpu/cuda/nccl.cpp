#include <towpath/core/gpu/cuda/libraries.hpp>

#if __has_include(<nccl.h>)

#include <nccl.h>

namespace towpath::gpu::cuda {
namespace {

/// An engine that has loaded an NCCL of its own shares it with us.
struct nccl {
  shared_library library{"libnccl.so.2"};
  TOWPATH_SYMBOL(ncclGetErrorString);
  TOWPATH_SYMBOL(ncclGetLastError);
  TOWPATH_SYMBOL(ncclGetUniqueId);
  TOWPATH_SYMBOL(ncclCommInitRankConfig);
  TOWPATH_SYMBOL(ncclCommGetAsyncError);
  TOWPATH_SYMBOL(ncclCommAbort);
  TOWPATH_SYMBOL(ncclSend);
  TOWPATH_SYMBOL(ncclRecv);

  status check(ncclResult_t outcome) const {
    return outcome == ncclSuccess || outcome == ncclInProgress
               ? status{}
               : fail(errc::io, "NCCL has failed: {}: {}", ncclGetErrorString(outcome),
                      ncclGetLastError(nullptr));
  }
};

class nccl_pair final : public communicator {
public:
  nccl_pair(const nccl& api, const context& gpu, int rank) : api_(api), gpu_(gpu), rank_(rank) {}

  ~nccl_pair() override {
    if (const context::entered cuda{gpu_}; handle_ != nullptr)
      api_.ncclCommAbort(handle_);
  }

  status start(const ncclUniqueId& id) {
    const context::entered cuda{gpu_};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return api_.check(api_.ncclCommInitRankConfig(&handle_, 2, id, rank_, &config));
  }

  result<bool> ready() override {
    const context::entered cuda{gpu_};
    auto state = ncclSuccess;
    TOWPATH_CHECK(api_.check(api_.ncclCommGetAsyncError(handle_, &state)));
    TOWPATH_CHECK(api_.check(state));
    return state == ncclSuccess;
  }

  status send(stream& queue, address from, std::size_t size) override {
    const context::entered cuda{gpu_};
    return api_.check(api_.ncclSend(pointer_to(from), size, ncclUint8, 1 - rank_, handle_,
                                    stream_of(queue.handle())));
  }

  status receive(stream& queue, address to, std::size_t size) override {
    const context::entered cuda{gpu_};
    return api_.check(api_.ncclRecv(pointer_to(to), size, ncclUint8, 1 - rank_, handle_,
                                    stream_of(queue.handle())));
  }

private:
  const nccl& api_;
  context gpu_;
  int rank_;
  ncclComm_t handle_ = nullptr;
};

} // namespace

status check_nccl() {
  TOWPATH_CHECK(load_table<nccl>());
  return {};
}

result<std::vector<std::byte>> new_nccl_id() {
  TOWPATH_TRY(api, load_table<nccl>());
  ncclUniqueId id{};
  TOWPATH_CHECK(api->check(api->ncclGetUniqueId(&id)));
  const auto bytes = std::as_bytes(std::span{&id, 1});
  return std::vector(bytes.begin(), bytes.end());
}

result<std::unique_ptr<communicator>> connect_nccl(const context& gpu,
                                                   std::span<const std::byte> id, int rank) {
  TOWPATH_TRY(api, load_table<nccl>());
  ncclUniqueId unique{};
  if (id.size() != sizeof unique)
    return fail(errc::protocol, "the peer's NCCL id is malformed");
  std::memcpy(&unique, id.data(), sizeof unique);
  auto made = std::make_unique<nccl_pair>(*api, gpu, rank);
  TOWPATH_CHECK(made->start(unique));
  return std::unique_ptr<communicator>{std::move(made)};
}

} // namespace towpath::gpu::cuda

#else

namespace towpath::gpu::cuda {

status check_nccl() {
  return built_without("NCCL");
}

result<std::vector<std::byte>> new_nccl_id() {
  return check_nccl().error();
}

result<std::unique_ptr<communicator>> connect_nccl(const context&, std::span<const std::byte>,
                                                   int) {
  return check_nccl().error();
}

} // namespace towpath::gpu::cuda

#endif
