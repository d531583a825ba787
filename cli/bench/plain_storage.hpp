#pragma once

#include <towpath/kv/storage_settings.hpp>

#include <memory>

namespace towpath::cli {

/// What a medium does with no cache in the way: blocks to and from memory, with no checksums, and
/// as many at once as its tier keeps in flight. Each call moves them all, and returns seconds.
class plain_storage {
public:
  virtual ~plain_storage() = default;
  virtual std::string name() const = 0;
  virtual result<double> time_write() = 0;
  virtual result<double> time_read() = 0;
};

/// `pwrite` and `pread` on a preallocated file. Writing ends with `fdatasync`.
result<std::unique_ptr<plain_storage>> plain_direct_io(const std::string& path, std::uint64_t bytes,
                                                       std::uint64_t block_bytes);

/// A PUT or GET a block. Destroying it deletes the objects.
result<std::unique_ptr<plain_storage>>
plain_requests(const s3_settings& settings, std::uint64_t bytes, std::uint64_t block_bytes);

} // namespace towpath::cli
