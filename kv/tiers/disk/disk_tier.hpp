#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/kv/medium.hpp>

namespace towpath::kv::disk {

/// Checks all that needs no I/O.
status check_settings(const disk_settings& settings);

/// Locks the directories and opens their files. It changes nothing unless all can be used.
result<std::shared_ptr<medium>> open_disk(const disk_settings& settings);

backend disk_backend();

/// The same tier and format, on GPUDirect Storage.
backend gds_backend();
backend gds_threads_backend();

} // namespace towpath::kv::disk
