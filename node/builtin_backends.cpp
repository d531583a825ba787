#include <towpath/node/builtin_backends.hpp>

#include <towpath/experts/grpc/channel.hpp>
#include <towpath/experts/kernels/backends.hpp>
#include <towpath/kv/leader/policy/eviction_policy.hpp>
#include <towpath/kv/tiers/disk/disk_tier.hpp>
#include <towpath/kv/tiers/memory/memory_tier.hpp>
#include <towpath/kv/tiers/s3/s3_tier.hpp>
#include <towpath/transports/cuda/cuda_transport.hpp>
#include <towpath/transports/nccl/nccl_transport.hpp>
#include <towpath/transports/rdma/rdma_transport.hpp>
#include <towpath/transports/shm/shm_transport.hpp>
#include <towpath/transports/tcp/tcp_transport.hpp>

namespace towpath {

void register_builtin_backends() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const auto describe : {
             cuda::cuda_backend,
             nccl::nccl_backend,
             shm::shm_backend,
             rdma::rdma_backend,
             tcp::tcp_backend,
             kv::memory_tier_backend,
             kv::disk::disk_backend,
             kv::disk::gds_backend,
             kv::disk::gds_threads_backend,
             kv::s3::s3_backend,
             kv::learned_backend,
             kv::lru_backend,
             detail::experts::grpc_backend,
         })
      static_cast<void>(backend_registry::global().add(describe()));
    for (auto& kernel : detail::experts::kernel_backends())
      static_cast<void>(backend_registry::global().add(std::move(kernel)));
  });
}

} // namespace towpath
