#include <towpath/core/random.hpp>

#include <sodium.h>

#include <cstdlib>
#include <vector>

namespace towpath {

void ensure_sodium() {
  static const bool ready = ::sodium_init() >= 0;
  if (!ready)
    std::abort();
}

std::string random_token(std::size_t bytes) {
  ensure_sodium();
  std::vector<unsigned char> raw(bytes);
  ::randombytes_buf(raw.data(), raw.size());
  std::string digits(bytes * 2, '\0');
  ::sodium_bin2hex(digits.data(), digits.size() + 1, raw.data(), raw.size());
  return digits;
}

incarnation new_incarnation() {
  ensure_sodium();
  incarnation fresh{};
  ::randombytes_buf(&fresh, sizeof fresh);
  return fresh;
}

bool same_secret(std::string_view left, std::string_view right) {
  return left.size() == right.size() &&
         ::sodium_memcmp(left.data(), right.data(), left.size()) == 0;
}

} // namespace towpath
