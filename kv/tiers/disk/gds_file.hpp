#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/kv/tiers/disk/disk_file.hpp>

namespace towpath::kv::disk {

/// Moves all of an operation's bytes, which are on the CPU or on a GPU. Returns its `failure`.
int run_directly(gpu::direct_file& file, file_direction direction, file_operation rest);

/// A file of the pool whose bytes move through cuFile, with up to `threads` calls at once.
result<std::unique_ptr<disk_file>> make_gds_file(std::string name, unique_fd file, bool direct,
                                                 unsigned threads);

} // namespace towpath::kv::disk
