#include <towpath/transports/shm/tensor_access.hpp>

#include <towpath/core/fail.hpp>

namespace towpath::shm {
namespace {

constexpr std::uint64_t in_arena = 1;
constexpr std::uint64_t in_process = 2;

// The sender polls for the end of such a pull, and a helper would wake too late to gain much.
constexpr std::uint64_t lone_pull_bytes = 2 * mib;

status read_process(pid_t owner, const std::vector<iovec>& into, const std::vector<iovec>& from,
                    std::size_t size) {
  const auto count =
      ::process_vm_readv(owner, into.data(), into.size(), from.data(), from.size(), 0);
  if (count == static_cast<ssize_t>(size))
    return {};
  if (count < 0 && errno == ESRCH)
    return fail(errc::peer_lost, "the sender has died");
  // EFAULT is also what memory gives that the kernel will not pin, such as a device's.
  return fail_errno(errc::not_implemented,
                    "the kernel does not let this process read the sender's memory");
}

} // namespace

result<remote_tensor> describe_tensor(const tensor_view& tensor, const arena* exported) {
  if (const auto offset = exported != nullptr ? exported->offset_of(tensor) : std::nullopt)
    return remote_tensor{in_arena, *offset, tensor.type, tensor.shape, tensor.strides};
  if (!has_long_runs(tensor))
    return fail(errc::not_implemented, "the tensor's runs are too short to be read in place");
  return remote_tensor{in_process, reinterpret_cast<std::uintptr_t>(tensor.data), tensor.type,
                       tensor.shape, tensor.strides};
}

result<tensor_view> view_in_arena(const remote_tensor& tensor, const arena* remote) {
  if (tensor.region != in_arena || remote == nullptr)
    return fail(errc::protocol, "the tensor is not in the peer's arena");
  return remote->view_of(tensor);
}

status pull_tensor(const pull_request& request, const arena* remote, pid_t owner,
                   const std::function<bool()>& stopped) {
  const auto plan = plan_copy(request.kernels, request.range.size(),
                              {.threads = request.range.size() <= lone_pull_bytes ? 1U : 0U});
  if (request.source.region != in_process) {
    TOWPATH_TRY(source, view_in_arena(request.source, remote));
    return for_each_piece(request.range, plan.threads, stopped, [&](byte_range piece) {
      copy_range(request.destination, source, piece, {plan.kernel, 1});
      return status{};
    });
  }
  if (owner == 0)
    return fail(errc::not_implemented, "the sender's memory cannot be read from here");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only the kernel follows it.
  const auto source = request.source.view_at(reinterpret_cast<void*>(request.source.address));
  if (!source.validate() || !has_long_runs(source))
    return fail(errc::protocol, "the sender's tensor is malformed");
  return for_each_piece(request.range, plan.threads, stopped, [&](byte_range piece) {
    return fill_piece(request.destination, piece, plan.kernel, [&](const std::vector<iovec>& into) {
      return read_process(owner, into, runs_of(source, piece), piece.size());
    });
  });
}

} // namespace towpath::shm
