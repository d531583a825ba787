#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/messages/purge_record.hpp>

namespace towpath {

/// The purges that a cluster has made, for the nodes that were away. Merging two logs in any order
/// gives one that covers both.
class purge_log {
public:
  /// Returns those that it did not cover yet. Past its limits, its oldest give way to one purge of
  /// everything until then.
  std::vector<purge_record> merge(std::span<const purge_record> purges);

  const std::vector<purge_record>& records() const { return records_; }

  byte_buffer encode() const;

  /// `protocol` means a newer format, and `io` damage. No bytes are an empty log.
  static result<purge_log> decode(std::span<const std::byte> bytes);

  /// A file that is missing or damaged is an empty log.
  static result<purge_log> load(const std::string& path);
  status save(const std::string& path) const;

private:
  bool add(const purge_record& fresh);

  std::vector<purge_record> records_;
};

} // namespace towpath
