#pragma once

#include <towpath/core/result.hpp>

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

namespace towpath {

struct curl_api {
  decltype(&curl_global_init) global_init;
  decltype(&curl_version_info) version_info;
  decltype(&curl_easy_init) init;
  decltype(&curl_easy_cleanup) cleanup;
  decltype(&curl_easy_reset) reset;
  decltype(&curl_easy_setopt) set;
  decltype(&curl_easy_perform) perform;
  decltype(&curl_easy_getinfo) get;
  decltype(&curl_easy_strerror) describe;
  decltype(&curl_slist_append) append;
  decltype(&curl_slist_free_all) free_list;

  /// Has `handle` trust the certificates in `file`, or the system's if that is empty.
  void trust(CURL* handle, const std::string& file) const;
};

/// On first use, since libcurl and what it needs take longer to load than the rest of a command.
const result<curl_api>& load_curl();

} // namespace towpath
