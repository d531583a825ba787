#pragma once

#include <towpath/core/result.hpp>

#include <map>
#include <string>

namespace towpath::kv::s3 {

/// Trimmed, and empty if it is not set.
std::string variable(const char* name);

/// The first that is not empty.
std::string first_of(std::initializer_list<std::string> values);

/// One profile of the AWS files. A key that is indented under another is "outer.inner".
struct aws_profile {
  using section = std::map<std::string, std::string>;

  std::string name;
  /// Whether either file has it.
  bool exists = false;
  section credentials;
  /// With the keys of the `services` section that it names.
  section config;

  /// An empty `name` means `AWS_PROFILE`, or else "default". A file that does not exist is empty.
  static result<aws_profile> read(const std::string& name);

  /// The credentials file beats the configuration file.
  std::string operator[](const std::string& key) const;

  /// The endpoint that the variables or this profile give for "s3" or "sts". Empty if none does.
  std::string endpoint_of(const std::string& service) const;
};

/// Amazon's own host for a service, such as "s3.us-east-1.amazonaws.com".
std::string amazon_host(const std::string& service, const std::string& region);

} // namespace towpath::kv::s3
