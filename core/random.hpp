#pragma once

#include <towpath/core/ids.hpp>

#include <string>
#include <string_view>

namespace towpath {

/// `bytes` unpredictable bytes, as hexadecimal digits.
std::string random_token(std::size_t bytes);

incarnation new_incarnation();

/// Compares in constant time.
bool same_secret(std::string_view left, std::string_view right);

/// Prepares libsodium, which picks its vector code then. Cheap after the first call.
void ensure_sodium();

} // namespace towpath
