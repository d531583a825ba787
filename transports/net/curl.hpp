#pragma once

#include <towpath/core/os/shared_library.hpp>

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

namespace towpath {

struct curl_api {
  shared_library library;

  decltype(&curl_global_init) global_init = library.find("curl_global_init");
  decltype(&curl_version_info) version_info = library.find("curl_version_info");
  decltype(&curl_easy_init) init = library.find("curl_easy_init");
  decltype(&curl_easy_cleanup) cleanup = library.find("curl_easy_cleanup");
  decltype(&curl_easy_reset) reset = library.find("curl_easy_reset");
  decltype(&curl_easy_setopt) set = library.find("curl_easy_setopt");
  decltype(&curl_easy_perform) perform = library.find("curl_easy_perform");
  decltype(&curl_easy_getinfo) get = library.find("curl_easy_getinfo");
  decltype(&curl_easy_strerror) describe = library.find("curl_easy_strerror");
  decltype(&curl_getdate) parse_date = library.find("curl_getdate");
  decltype(&curl_slist_append) append = library.find("curl_slist_append");
  decltype(&curl_slist_free_all) free_list = library.find("curl_slist_free_all");

  /// Has `handle` trust the certificates in `file`, or the system's if that is empty.
  void trust(CURL* handle, const std::string& file) const;
};

/// On first use, since libcurl and what it needs take longer to load than the rest of a command.
const result<curl_api>& load_curl();

} // namespace towpath
