#include <towpath/transports/net/curl.hpp>

#include <unistd.h>

namespace towpath {
namespace {

#ifdef TOWPATH_PORTABLE
constexpr const char* curl_library = "libcurl-towpath.so";

/// The wheel's libcurl runs on any system, so it cannot be built with the place of the
/// certificates.
void trust_system(const curl_api& api, CURL* handle) {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  if (const char* folder = std::getenv("SSL_CERT_DIR"))
    api.set(handle, CURLOPT_CAPATH, folder);
  const char* file = std::getenv("SSL_CERT_FILE");
  // NOLINTEND(concurrency-mt-unsafe)
  // These are the places of Debian, Red Hat, SUSE and the rest.
  for (const char* bundle :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"})
    if ((file == nullptr || *file == 0) && ::access(bundle, R_OK) == 0)
      file = bundle;
  api.set(handle, CURLOPT_CAINFO, file);
}
#else
constexpr const char* curl_library = "libcurl.so.4";

void trust_system(const curl_api&, CURL*) {}
#endif

} // namespace

void curl_api::trust(CURL* handle, const std::string& file) const {
  if (file.empty())
    trust_system(*this, handle);
  else
    set(handle, CURLOPT_CAINFO, file.c_str());
}

const result<curl_api>& load_curl() {
  static const auto loaded = []() -> result<curl_api> {
    const curl_api api{shared_library{curl_library}};
    TOWPATH_CHECK(api.library.check());
    if (api.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
      return fail(errc::no_capable_backend, "libcurl cannot start");
    return api;
  }();
  return loaded;
}

} // namespace towpath
