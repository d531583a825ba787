#pragma once

#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/core/stop_gate.hpp>

namespace towpath {

/// A tensor that a peer has exposed on a channel. The numbers mean something to its transport
/// alone.
struct remote_tensor {
  std::uint64_t region = 0;
  std::uint64_t address = 0;
  dtype type = dtype::u8;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  /// For a transport that needs more than the numbers to find the memory.
  std::vector<std::byte> key;

  tensor_view view_at(void* data) const { return {data, type, shape, strides}; }
};

/// A one-sided read of part of an exposed tensor, into the same part of a local one of its size.
struct pull_request {
  remote_tensor source;
  tensor_view destination;
  byte_range range;
  copy_kernels kernels{};
  /// For a destination on a GPU.
  gpu::access gpu;
  stop_gate gate;
  /// Sources and destinations to be read whole as well, if the transport `batches_pulls`.
  std::vector<std::pair<remote_tensor, tensor_view>> further;
};

} // namespace towpath
