#pragma once

#include <towpath/kv/tiers/disk/disk_flags.hpp>
#include <towpath/kv/tiers/s3/s3_flags.hpp>
#include <towpath/node/node_config.hpp>

namespace towpath {

/// Adds Towpath's own transports, tiers and policies to the global registry, once.
void register_builtin_backends();

/// Visits each member of `node_config` that belongs to a built-in tier, with that tier's flags.
void for_each_short_form(const auto& visit) {
  visit(&node_config::disk, kv::disk::flags());
  visit(&node_config::s3, kv::s3::flags());
}

} // namespace towpath
