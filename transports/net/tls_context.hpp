#pragma once

#include <towpath/core/result.hpp>

#include <memory>

struct ssl_ctx_st;

namespace towpath {

struct credentials;

/// Loaded credentials. Trust is membership of the cluster's own authority; names are not checked.
/// Internal: a transport from outside the tree only passes one on.
class tls_context {
public:
  static result<tls_context> load(const credentials& files);

private:
  friend class tls_stream;

  std::shared_ptr<ssl_ctx_st> context_;
};

} // namespace towpath
