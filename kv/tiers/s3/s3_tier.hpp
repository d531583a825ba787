#pragma once

#include <towpath/kv/tiers/medium_factory.hpp>

namespace towpath::kv::s3 {

/// Reads the settings and the keys, and sends nothing yet.
result<std::shared_ptr<medium>> open_s3(const s3_settings& settings);

backend s3_backend();

} // namespace towpath::kv::s3
