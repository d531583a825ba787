#pragma once

#include <towpath/kv/medium.hpp>
#include <towpath/kv/tiers/disk/block_file.hpp>

namespace towpath::kv::disk {

/// Blocks in a pool of files. `locks` are held for as long as it lives. With `direct_threads`,
/// clients are told to read the files into their GPUs themselves, on that many threads.
std::shared_ptr<medium> make_disk_medium(std::vector<std::unique_ptr<block_file>> files,
                                         std::vector<unique_fd> locks = {},
                                         unsigned direct_threads = 0);

} // namespace towpath::kv::disk
