#pragma once

#include <towpath/kv/tiers/s3/aws_config.hpp>
#include <towpath/kv/tiers/s3/key_sources.hpp>

namespace towpath::kv::s3 {

/// All but the `arn` may be empty.
struct role {
  std::string arn;
  std::string session_name;
  std::string external_id;
  std::string seconds;
};

/// The programs and servers that hand out keys. Each call blocks until it has ended or is
/// `stopped`.
struct key_services {
  const target& where;
  /// Empty means Amazon's.
  std::string sts_endpoint;
  const std::function<bool()>& stopped;

  result<access_keys> run_process(const std::string& command) const;

  /// The keys are empty unless the container's variables name an agent.
  result<access_keys> ask_container_agent() const;

  /// The file is read each time, since its token is replaced too.
  result<access_keys> assume_with_token(const role& wanted, const std::string& token_file) const;
  result<access_keys> assume_with_keys(const role& wanted, const access_keys& source) const;
};

} // namespace towpath::kv::s3
