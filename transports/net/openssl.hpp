#pragma once

#include <openssl/err.h>

#include <memory>
#include <string>

namespace towpath {

#ifdef TOWPATH_PORTABLE
/// The system's settings are for its own OpenSSL, and can name modules that this copy cannot load.
inline const bool openssl_started =
    ::OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr) == 1;
#endif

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
