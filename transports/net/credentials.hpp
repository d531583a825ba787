#pragma once

#include <towpath/core/result.hpp>

#include <string>

namespace towpath {

/// The files that make their holder a member of one cluster.
struct credentials {
  std::string folder;

  /// `given`, or `TOWPATH_CREDENTIALS`, or the user's default folder.
  static result<credentials> locate(const std::string& given);

  std::string authority_file() const { return folder + "/ca.pem"; }
  std::string certificate_file() const { return folder + "/cert.pem"; }
  std::string key_file() const { return folder + "/key.pem"; }

  /// Makes a new authority and one member's key, unless the folder has any of the files. Safe when
  /// several processes do it at once, also on several machines.
  status create_if_missing() const;

  enum class rotation { trusts_both, uses_new, done };

  /// Takes the next of the three steps to new credentials. Holders of the files from two steps in a
  /// row accept each other.
  result<rotation> rotate() const;
};

} // namespace towpath
