#include <towpath/transports/shm/tensor_access.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/transports/staging.hpp>

#include <sys/mman.h>

namespace towpath::shm {
namespace {

constexpr std::uint64_t in_process = 2;

// The sender polls for the end of such a pull, and a helper would wake too late to gain much.
constexpr std::uint64_t lone_pull_bytes = 2 * mib;

// From here on, the faults that huge pages save cost more than aligning a mapping for them.
constexpr std::int64_t huge_mapping_bytes = 256 * kib;

status read_process(pid_t owner, const std::vector<iovec>& into, const std::vector<iovec>& from,
                    std::size_t size) {
  const auto count =
      ::process_vm_readv(owner, into.data(), into.size(), from.data(), from.size(), 0);
  if (count == static_cast<ssize_t>(size))
    return {};
  if (count < 0 && errno == ESRCH)
    return fail(errc::peer_lost, "the sender has died");
  // This says nothing of other tensors: the kernel will not pin some memory, such as a device's,
  // and a sender may have freed the source of a put that it has aborted.
  if (count >= 0 || errno == EFAULT || errno == ENOMEM)
    return fail(stage_this_time, "the kernel cannot read this tensor in the sender's memory");
  return fail_errno(errc::not_implemented,
                    "the kernel does not let this process read the sender's memory");
}

} // namespace

result<remote_tensor> describe_tensor(const tensor_view& tensor, const arena* exported) {
  if (const auto offset = exported != nullptr ? exported->offset_of(tensor) : std::nullopt)
    return remote_tensor{arena_region, *offset, tensor.type, tensor.shape, tensor.strides};
  if (!has_long_runs(tensor))
    return fail(errc::not_implemented, "the tensor's runs are too short to be read in place");
  return remote_tensor{in_process, reinterpret_cast<std::uintptr_t>(tensor.data), tensor.type,
                       tensor.shape, tensor.strides};
}

result<tensor_view> view_in_arena(const remote_tensor& tensor, const arena* remote) {
  if (tensor.region != arena_region || remote == nullptr)
    return fail(errc::protocol, "the tensor is not in the peer's arena");
  return remote->view_of(tensor);
}

result<mapped_tensor> map_privately(const remote_tensor& tensor, const arena* remote, int file) {
  TOWPATH_TRY(view, view_in_arena(tensor, remote));
  if (file < 0)
    return fail(errc::not_implemented, "only a transport that listens can borrow");
  const auto [lowest, highest] = reach_of(view);
  const auto unit = highest - lowest < huge_mapping_bytes
                        ? static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE))
                        : huge_page_size;
  const auto begin = (tensor.address + lowest) / unit * unit;
  const auto size = round_up(tensor.address + highest, unit) - begin;
  TOWPATH_TRY(room, mapping::anonymous(unit == huge_page_size ? size + unit : size));
  auto* start = room.data() + -reinterpret_cast<std::uintptr_t>(room.data()) % unit;
  if (::mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
             static_cast<off_t>(begin)) == MAP_FAILED)
    return fail_errno(errc::out_of_memory, "cannot map {} of the sender's pool", format_size(size));
  view.data = start + (tensor.address - begin);
  return mapped_tensor{std::move(view), std::make_shared<mapping>(std::move(room))};
}

bool is_in_arena(const remote_tensor& tensor) {
  return tensor.region == arena_region;
}

status upload_from_arena(const pull_request& request, const arena* remote,
                         const std::function<bool()>& stopped) {
  TOWPATH_TRY(source, view_in_arena(request.source, remote));
  // This only starts the pinning. Until it is done, the copy goes through buffers.
  remote->pin(*request.gpu.way, request.source.address);
  return gpu::copy_range(*request.gpu.way, request.destination, source, request.range,
                         request.kernels, stopped);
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
