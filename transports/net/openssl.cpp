#include <towpath/transports/net/openssl.hpp>

#include <towpath/core/os/memory_reserve.hpp>

#include <openssl/crypto.h>

#include <cstdlib>

namespace towpath {
namespace {

void* reallocate(void* memory, std::size_t size, const char*, int) {
  if (size == 0) {
    std::free(memory);
    return nullptr;
  }
  for (;;)
    if (void* fresh = std::realloc(memory, size); fresh != nullptr || !spend_memory_reserve())
      return fresh;
}

void* allocate(std::size_t size, const char* file, int line) {
  return reallocate(nullptr, size, file, line);
}

} // namespace

bool start_openssl() noexcept {
  // A program that has used OpenSSL already, or has its own allocator for it, keeps what it has.
  CRYPTO_malloc_fn current = nullptr;
  ::CRYPTO_get_mem_functions(&current, nullptr, nullptr);
  if (current == ::CRYPTO_malloc)
    ::CRYPTO_set_mem_functions(allocate, reallocate, nullptr);
#ifdef TOWPATH_PORTABLE
  // The system's settings are for its own OpenSSL, and can name modules that this copy cannot load.
  ::OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
#endif
  return true;
}

} // namespace towpath
