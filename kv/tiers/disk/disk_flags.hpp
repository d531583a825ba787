#pragma once

#include <towpath/kv/tiers/short_form.hpp>

namespace towpath::kv::disk {

short_form<disk_settings> flags();

} // namespace towpath::kv::disk
