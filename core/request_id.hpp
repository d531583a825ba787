#pragma once

#include <string>
#include <string_view>

namespace towpath {

/// While it lives, the KV and expert calls that this thread starts carry `id` to every node that
/// they reach, whose log lines about them show it. Only its first 128 bytes count.
class scoped_request_id {
public:
  explicit scoped_request_id(std::string_view id);
  scoped_request_id(const scoped_request_id&) = delete;
  scoped_request_id& operator=(const scoped_request_id&) = delete;
  ~scoped_request_id();

  /// Empty if there is none.
  static const std::string& current();

private:
  std::string previous_;
};

} // namespace towpath
