#pragma once

#include <towpath/kv/disk/pool_file.hpp>
#include <towpath/kv/storage/medium.hpp>

namespace towpath::kv::disk {

/// Blocks in a pool of files. `locks` are held for as long as it lives.
std::shared_ptr<medium> make_disk_medium(std::vector<std::unique_ptr<pool_file>> files,
                                         std::vector<unique_fd> locks = {});

} // namespace towpath::kv::disk
