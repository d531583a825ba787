#pragma once

#include <towpath/core/result.hpp>

#include <cstdint>
#include <string>

namespace towpath {

/// Reads a file that a person may have saved, as UTF-8 with no byte order mark and with LF line
/// ends. UTF-16 is converted. A file over `limit` bytes is refused. The path is as `expand_path`
/// takes it.
result<std::string> read_text_file(const std::string& path, std::uint64_t limit);

/// The same for bytes that have been read already. `name` is for errors.
result<std::string> decode_text(std::string bytes, const std::string& name);

} // namespace towpath
