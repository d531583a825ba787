#pragma once

#include <towpath/core/gpu/port.hpp>

namespace towpath::kv::disk {

/// A file of a node's disk tier, for reading into this GPU. The process keeps those that it has
/// used lately open, since registering one with cuFile takes longer than a small load. Thread-safe.
result<std::shared_ptr<gpu::direct_file>> open_kept_file(gpu::port& way, const std::string& path);

} // namespace towpath::kv::disk
