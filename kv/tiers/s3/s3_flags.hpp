#pragma once

#include <towpath/kv/tiers/short_form.hpp>

namespace towpath::kv::s3 {

short_form<s3_settings> flags();

} // namespace towpath::kv::s3
