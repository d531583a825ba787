#pragma once

#include <towpath/core/copy/packed_copy.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/core/stop_gate.hpp>
#include <towpath/messages/location.hpp>
#include <towpath/messages/transfer_report.hpp>

#include <memory>

namespace towpath {

/// A one-sided transfer between local tensors and a peer's arena.
struct transfer_request {
  transfer_direction direction = transfer_direction::read;
  location_list remote;
  std::shared_ptr<const packed_layout> layout;
  /// The local page for each remote location.
  std::vector<std::int64_t> pages;
  /// Selected on the thread that submitted the work.
  copy_kernels kernels{};
  /// Set if the local tensors are on a GPU.
  gpu::access gpu;
  stop_gate gate;
  /// If not empty, it goes in stages, each up to this many of the layout's groups.
  std::vector<std::uint32_t> stage_ends;
  /// Runs after each stage that found all records current.
  std::function<void(std::size_t stage)> on_stage;
  /// If set, this does all the work, and no peer is involved.
  std::function<result<transfer_report>(const transfer_request&, const gpu::stop_check&)>
      local_work;
};

} // namespace towpath
