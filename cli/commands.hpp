#pragma once

#include <towpath/core/result.hpp>

#include <map>
#include <optional>
#include <string>

// Values are the text that the user typed, so that each command can say what is wrong with them.
namespace towpath::cli {

struct serve_options {
  std::optional<std::string> config_file;
  /// By the setting's key.
  std::map<std::string, std::string> flags;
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
  bool json = false;
};

status replay(const replay_options& options);

struct status_options {
  std::string node;
  std::string credentials;
  bool json = false;
};

status show_status(const status_options& options);

status list_backends(bool json);

status bench(const std::string& suite, bool json);

status check_config(const std::string& path);

} // namespace towpath::cli
