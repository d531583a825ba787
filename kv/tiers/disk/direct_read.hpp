#pragma once

#include <towpath/kv/protocol.hpp>
#include <towpath/messages/transfer.hpp>

// A client's side of GPUDirect Storage: from the disk tier's files to its pages, past the CPU.
namespace towpath::kv::disk {

/// A `transfer_request::local_work`, for blocks that the GPU can check by itself.
result<transfer_report> read_directly(const file_locations& places, const transfer_request& request,
                                      const gpu::stop_check& stopped);

} // namespace towpath::kv::disk
