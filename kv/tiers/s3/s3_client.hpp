#pragma once

#include <towpath/kv/tiers/s3/s3_target.hpp>

#include <functional>
#include <map>
#include <memory>
#include <span>

namespace towpath::kv::s3 {

struct s3_request {
  const char* method = "GET";
  /// The whole key, not encoded. Empty for the bucket itself.
  std::string key;
  std::map<std::string, std::string> query;
  std::span<const std::byte> body;
  /// Takes a successful reply's bytes, with their position, which starts again on a retry.
  /// Returning false ends the request as a success.
  std::function<bool(std::uint64_t position, std::span<const std::byte> bytes)> receive;
  time_point deadline = never;
};

/// Signed requests to one bucket, on connections that are kept. Thread-safe.
class s3_client {
public:
  /// Why libcurl cannot be used, if so.
  static std::optional<std::string> unavailable();

  /// The keys are looked for with the first request.
  static result<std::unique_ptr<s3_client>> create(target where);

  virtual ~s3_client() = default;

  /// Blocks, and retries what may pass, for up to 15 s but not past the deadline. Fails with
  /// `not_found` if there is no such key, and with `unreachable` or `timeout` if the server does
  /// not answer. No error has a secret.
  virtual status send(const s3_request& request) = 0;

  /// Has all requests fail within a second, and all later ones at once.
  virtual void interrupt() = 0;
};

} // namespace towpath::kv::s3
