#pragma once

#include <openssl/err.h>

#include <memory>
#include <string>

namespace towpath {

/// Lets OpenSSL fall back on the memory reserve. It sets up its tables only once, and stays broken
/// if an allocation fails then.
bool start_openssl() noexcept;
inline const bool openssl_started = start_openssl();

template <auto Free>
struct openssl_deleter {
  template <class T>
  void operator()(T* object) const {
    Free(object);
  }
};

template <class T, auto Free>
using openssl_ptr = std::unique_ptr<T, openssl_deleter<Free>>;

/// The first cause in this thread's queue of OpenSSL errors, which it empties.
inline std::string take_openssl_error() {
  const auto* reason = ::ERR_reason_error_string(::ERR_peek_error());
  ::ERR_clear_error();
  return reason != nullptr ? reason : "no reason given";
}

} // namespace towpath
