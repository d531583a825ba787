#pragma once

#include <towpath/cli/scratch_folder.hpp>
#include <towpath/client/kv_cache.hpp>

#include <sys/types.h>

namespace towpath {
class control_client;
} // namespace towpath

namespace towpath::cli {

/// `towpath serve` in a second process, which ends with this object or with this process.
class child_node {
public:
  /// Starts a node for `model` alone, which may use all of its memory, and connects to it.
  static result<std::unique_ptr<child_node>> start(std::uint64_t memory, const std::string& policy,
                                                   const kv_model& model,
                                                   std::vector<std::string> flags = {});

  /// Starts a node with these flags, for the caller to connect to. With `shared`, it takes those
  /// credentials instead of its own.
  static result<std::unique_ptr<child_node>> start(std::vector<std::string> flags,
                                                   const std::string& shared = {});

  child_node() = default;
  child_node(const child_node&) = delete;
  child_node& operator=(const child_node&) = delete;
  ~child_node();

  pid_t pid() const { return pid_; }
  const std::string& address() const { return address_; }
  const std::string& credentials() const { return credentials_->path(); }

  /// These two are for a node that was started for a model.
  kv_cache& cache() { return *cache_; }
  result<std::string> status_document() const;

private:
  result<std::string> launch(std::vector<std::string> arguments);

  pid_t pid_ = -1;
  std::string address_;
  std::optional<scratch_folder> credentials_{std::in_place};
  std::optional<kv_cache> cache_;
  std::shared_ptr<control_client> control_;
};

} // namespace towpath::cli
