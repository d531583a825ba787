#pragma once

#include <towpath/transports/arena.hpp>
#include <towpath/transports/transport.hpp>

// How one process reaches another's tensor: through the mapped arena, or by asking the kernel.
namespace towpath::shm {

/// `exported` and `remote` may be null.
result<remote_tensor> describe_tensor(const tensor_view& tensor, const arena* exported);
result<tensor_view> view_in_arena(const remote_tensor& tensor, const arena* remote);

/// Maps the tensor anew from the arena's `file`, copy-on-write. PyTorch ignores that a view is
/// read-only, so a write must neither fault nor reach the owner or another borrower.
result<mapped_tensor> map_privately(const remote_tensor& tensor, const arena* remote, int file);

bool is_in_arena(const remote_tensor& tensor);

/// Has a GPU copy a tensor straight from the peer's arena, once that is pinned here too.
status upload_from_arena(const pull_request& request, const arena* remote,
                         const std::function<bool()>& stopped);

/// `owner` is zero if its ordinary memory is not to be read.
status pull_tensor(const pull_request& request, const arena* remote, pid_t owner,
                   const std::function<bool()>& stopped);

} // namespace towpath::shm
