#include <towpath/node/status/tenant_digests.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/random.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>

#include <nlohmann/json.hpp>
#include <sodium.h>

namespace towpath {
namespace {

using json = nlohmann::ordered_json;

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

/// Sets `key` to the digest in every object that names a tenant.
std::string with_digests(const std::string& status, const tenant_digest& digest, const char* key) {
  const auto add = [&](int, json::parse_event_t event, json& value) {
    if (event == json::parse_event_t::object_end && value.contains("tenant"))
      value[key] = digest(value["tenant"].get<std::string>());
    return true;
  };
  return json::parse(status, add).dump();
}

} // namespace

result<tenant_digest> make_tenant_digest(const credentials& files) {
  ensure_sodium();
  TOWPATH_TRY(secret, read_text_file(files.key_file(), mib));
  std::array<unsigned char, crypto_generichash_KEYBYTES> key{};
  ::crypto_generichash(key.data(), key.size(), bytes_of(secret), secret.size(), nullptr, 0);
  return tenant_digest{[key](std::string_view tenant) {
    std::array<std::uint64_t, 2> hash{};
    ::crypto_generichash(reinterpret_cast<unsigned char*>(hash.data()), sizeof hash,
                         bytes_of(tenant), tenant.size(), key.data(), key.size());
    // Having no salt is no secret.
    return tenant.empty() ? std::string{} : fmt::format("{:016x}", hash[0]);
  }};
}

std::string add_tenant_digests(const std::string& status, const tenant_digest& digest) {
  return with_digests(status, digest, "tenant_digest");
}

std::string hide_tenants(const std::string& status, const tenant_digest& digest) {
  return with_digests(status, digest, "tenant");
}

} // namespace towpath
