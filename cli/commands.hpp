#pragma once

#include <towpath/core/result.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

// Values are the text that the user typed, so that each command can say what is wrong with them.
namespace towpath::cli {

struct serve_options {
  std::optional<std::string> config_file;
  /// By the setting's key.
  std::map<std::string, std::vector<std::string>> flags;
};

status serve(const serve_options& options);

struct replay_options {
  std::optional<std::string> trace;
  std::optional<std::string> node;
  std::string credentials;
  std::optional<std::string> capacity_tokens;
  std::string bytes_per_token = "64";
  std::optional<std::string> policy;
  std::string seed = "1";
  bool sizing = false;
  bool json = false;
};

status replay(const replay_options& options);

struct status_options {
  std::string node;
  std::string credentials;
  bool json = false;
};

struct show_options : status_options {
  bool watch = false;
};

status show_status(const show_options& options);

struct purge_options : status_options {
  std::optional<std::string> model;
  std::optional<std::string> salt;
};

status purge(const purge_options& options);

struct change_options : status_options {
  bool load = true;
  std::string layers;
  std::string ids;
};

status change_experts(const change_options& options);

/// An empty `folder` is the default one.
status create_credentials(const std::string& folder);
status rotate_credentials(const std::string& folder);

struct backends_options {
  std::vector<std::string> plugins;
  bool json = false;
};

status list_backends(const backends_options& options);

struct bench_options {
  std::string suite;
  /// Not /tmp, which is often in memory.
  std::string disk = "/var/tmp";
  std::string s3;
  std::string kernel;
  bool json = false;
};

status bench(const bench_options& options);

status check_config(const std::string& path);

} // namespace towpath::cli
