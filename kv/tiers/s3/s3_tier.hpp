#pragma once

#include <towpath/core/backend_registry.hpp>

namespace towpath::kv::s3 {

backend s3_backend();

} // namespace towpath::kv::s3
