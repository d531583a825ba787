#include <towpath/kv/tiers/s3/key_sources.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/kv/tiers/s3/key_services.hpp>

namespace towpath::kv::s3 {
namespace {

// A longer chain of source profiles is taken for a loop.
constexpr int max_roles = 8;

access_keys keys_in_variables() {
  return {variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
          variable("AWS_SESSION_TOKEN")};
}

access_keys keys_in(const aws_profile::section& values) {
  return {
      value_in(values, "aws_access_key_id"), value_in(values, "aws_secret_access_key"),
      first_of({value_in(values, "aws_session_token"), value_in(values, "aws_security_token")})};
}

bool is_given(const access_keys& keys) {
  return !keys.id.empty() || !keys.secret.empty();
}

error no_keys(const aws_profile& profile) {
  return fail(errc::invalid_argument,
              "no S3 keys were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put both "
              "in the profile {} of the AWS credentials file; an instance's role is used only "
              "through a credential_process",
              quote(profile.name));
}

error unsupported(const aws_profile& profile, std::string_view feature) {
  return fail(errc::invalid_argument,
              "the AWS profile {} uses {}, which Towpath does not; use another profile with "
              "`credential_process = aws configure export-credentials --profile {}`",
              quote(profile.name), feature, printable(profile.name));
}

/// The keys that a profile has without taking a role. They are empty if it has none.
result<access_keys> own_keys(const key_services& services, const aws_profile& profile) {
  if (auto keys = keys_in(profile.credentials); is_given(keys))
    return keys;
  if (const auto command = profile["credential_process"]; !command.empty())
    return services.run_process(command);
  if (auto keys = keys_in(profile.config); is_given(keys))
    return keys;
  if (!first_of({profile["sso_session"], profile["sso_start_url"]}).empty())
    return unsupported(profile, "SSO");
  if (!profile["login_session"].empty())
    return unsupported(profile, "login_session");
  return access_keys{};
}

result<access_keys> keys_of(const key_services& services, const aws_profile& profile, int roles);

/// The keys with which a profile's role is asked for.
result<access_keys> source_keys(const key_services& services, const aws_profile& profile,
                                int roles) {
  const auto source = profile["credential_source"];
  if (source == "Environment")
    return keys_in_variables();
  if (source == "EcsContainer")
    return services.ask_container_agent();
  if (!source.empty())
    return unsupported(profile, "the credential_source " + quote(source));
  const auto name = first_of({profile["source_profile"], profile.name});
  if (name == profile.name)
    return own_keys(services, profile);
  TOWPATH_TRY(other, aws_profile::read(name));
  if (auto keys = keys_in(other.credentials); is_given(keys))
    return keys;
  return keys_of(services, other, roles + 1);
}

/// They are empty if the profile has none.
result<access_keys> keys_of(const key_services& services, const aws_profile& profile, int roles) {
  const role wanted{profile["role_arn"], profile["role_session_name"], profile["external_id"],
                    profile["duration_seconds"]};
  if (const auto file = profile["web_identity_token_file"]; !file.empty())
    return services.assume_with_token(wanted, file);
  if (wanted.arn.empty())
    return own_keys(services, profile);
  if (!profile["mfa_serial"].empty())
    return unsupported(profile, "mfa_serial");
  if (roles == max_roles)
    return fail(errc::invalid_argument,
                "the source_profile of the AWS profile {} leads in a circle", quote(profile.name));
  TOWPATH_TRY(source, source_keys(services, profile, roles));
  if (source.id.empty() || source.secret.empty())
    return fail(
        errc::invalid_argument,
        "the AWS profile {} has a role_arn, but no source_profile or credential_source with "
        "keys",
        quote(profile.name));
  return services.assume_with_keys(wanted, source);
}

result<access_keys> search(const key_services& services, const aws_profile& profile,
                           bool reads_variables) {
  if (auto keys = keys_in_variables(); reads_variables && is_given(keys))
    return keys;
  if (!profile.exists && profile.name != "default")
    return fail(errc::invalid_argument, "no S3 keys were found: the AWS files have no profile {}",
                quote(profile.name));
  const bool has_own_role =
      !first_of({profile["source_profile"], profile["credential_source"]}).empty();
  if (const auto file = variable("AWS_WEB_IDENTITY_TOKEN_FILE");
      reads_variables && !file.empty() && !has_own_role)
    return services.assume_with_token(
        {first_of({variable("AWS_ROLE_ARN"), profile["role_arn"]}),
         first_of({variable("AWS_ROLE_SESSION_NAME"), profile["role_session_name"]})},
        file);
  TOWPATH_TRY(keys, keys_of(services, profile, 0));
  return is_given(keys) ? keys : services.ask_container_agent();
}

} // namespace

result<access_keys> find_keys(const target& where, const std::function<bool()>& stopped) {
  TOWPATH_TRY(profile, aws_profile::read(where.profile));
  const key_services services{where, profile.endpoint_of("sts"), stopped};
  TOWPATH_TRY(keys, search(services, profile, where.profile.empty()));
  if (keys.id.empty() || keys.secret.empty())
    return no_keys(profile);
  for (const auto& each : {keys.id, keys.session_token})
    if (printable(each) != each)
      return fail(errc::invalid_argument, "the S3 key id or session token has a control character");
  return keys;
}

} // namespace towpath::kv::s3
