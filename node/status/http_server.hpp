#pragma once

#include <towpath/transports/net/address.hpp>

#include <functional>
#include <map>
#include <memory>

namespace towpath::http {

struct response {
  unsigned status = 200;
  std::string content_type = "text/plain; charset=utf-8";
  std::string body;
};

struct route {
  std::function<response()> handler;
  /// One that blocks runs on another thread, so that it delays no probe.
  bool blocks = false;
};

/// By their paths.
using route_table = std::map<std::string, route, std::less<>>;

/// Answers GET and HEAD. No connection can hold up another: each has a deadline, and the oldest
/// gives way when there are too many.
class server {
public:
  static result<std::unique_ptr<server>> start(const host_port& address, route_table routes);

  virtual ~server() = default;
  virtual const std::string& address() const = 0;
};

} // namespace towpath::http
