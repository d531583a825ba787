#include <towpath/kv/tiers/s3/s3_target.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/text_file.hpp>
#include <towpath/core/units.hpp>
#include <towpath/transports/net/address.hpp>

#include <algorithm>
#include <map>
#include <sstream>

#include <unistd.h>

namespace towpath::kv::s3 {
namespace {

constexpr std::size_t max_prefix_bytes = 512;

using section = std::map<std::string, std::string>;

std::string variable(const char* name) {
  const char* value = std::getenv(name); // NOLINT(concurrency-mt-unsafe): Towpath sets none.
  return value != nullptr ? std::string{trim(value)} : "";
}

std::string first_of(std::initializer_list<std::string> values) {
  const auto* found = std::ranges::find_if(values, [](const auto& each) { return !each.empty(); });
  return found != values.end() ? *found : "";
}

bool has_only(std::string_view text, std::string_view others) {
  return std::ranges::all_of(text, [others](char letter) {
    return (letter >= '0' && letter <= '9') || (letter >= 'a' && letter <= 'z') ||
           (letter >= 'A' && letter <= 'Z') || others.find(letter) != std::string_view::npos;
  });
}

struct url_parts {
  std::string scheme;
  std::string host;
  std::string path;
};

url_parts split_url(std::string_view url) {
  const auto mark = url.find("://");
  if (mark == std::string_view::npos)
    return {};
  const auto rest = url.substr(mark + 3);
  const auto slash = std::min(rest.find('/'), rest.size());
  auto path = rest.substr(slash);
  while (path.ends_with('/'))
    path.remove_suffix(1);
  return {lower_case(url.substr(0, mark)), std::string{rest.substr(0, slash)}, std::string{path}};
}

std::string describe_url(std::string_view url) {
  return url.find_first_of("@?") == std::string_view::npos ? quote(url)
                                                           : "a URL with a user or a query";
}

/// Returns it with no slash at the end.
result<std::string> check_endpoint(std::string_view url) {
  const auto [scheme, host, path] = split_url(url);
  const bool has_port = host.find(':') != std::string::npos && !host.ends_with(']');
  if ((scheme != "http" && scheme != "https") || !has_only(host, ".-_:[]") ||
      !has_only(path, "/.-_~") || !parse_address(has_port ? host : host + ":80"))
    return fail(errc::invalid_argument, "{} is not an http(s) URL like https://HOST:PORT",
                describe_url(url));
  return scheme + "://" + host + path;
}

struct bucket_address {
  std::string endpoint;
  std::string bucket;
  std::string prefix;
};

result<bucket_address> parse_url(const std::string& url) {
  auto [scheme, host, path] = split_url(url);
  bucket_address found;
  if (scheme == "s3") {
    path = '/' + host + path;
  } else if (const auto endpoint = check_endpoint(scheme + "://" + host)) {
    found.endpoint = *endpoint;
  } else {
    path.clear();
  }
  const auto slash = std::min(path.find('/', 1), path.size());
  found.bucket = path.substr(0, slash).erase(0, 1);
  found.prefix = slash == path.size() ? "" : path.substr(slash + 1) + '/';
  if (found.bucket.empty() || !has_only(found.bucket, ".-_") || found.bucket.starts_with('.'))
    return fail(errc::invalid_argument,
                "{} is not like s3://BUCKET/PREFIX or http(s)://HOST:PORT/BUCKET/PREFIX; keys go "
                "in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                describe_url(url));
  const auto whole = '/' + found.prefix;
  const auto has = [&whole](const char* part) { return whole.find(part) != std::string::npos; };
  if (found.prefix.size() > max_prefix_bytes || has("//") || has("/./") || has("/../") ||
      printable(found.prefix) != found.prefix)
    return fail(
        errc::invalid_argument,
        "the S3 prefix must be text of at most {} bytes, with no empty, \".\" or \"..\" part",
        max_prefix_bytes);
  return found;
}

/// One section of an AWS file. A file that does not exist is empty.
result<section> read_section(const char* path_variable, const char* file, const std::string& name) {
  const auto path = first_of({variable(path_variable), variable("HOME") + "/.aws/" + file});
  section values;
  if (::access(path.c_str(), F_OK) != 0)
    return values;
  TOWPATH_TRY(text, read_text_file(path, mib));
  std::istringstream lines{text};
  bool inside = false;
  for (std::string whole; std::getline(lines, whole);) {
    const auto line = trim(whole);
    const auto equals = line.find('=');
    if (line.starts_with('[')) {
      auto title = trim(line.substr(1, line.find(']') - 1));
      inside = title == name || (title.starts_with("profile ") && trim(title.substr(8)) == name);
    } else if (inside && equals != std::string_view::npos && line[0] != '#' && line[0] != ';') {
      const auto value = line.substr(equals + 1);
      values[lower_case(trim(line.substr(0, equals)))] =
          trim(value.substr(0, std::min(value.find(" #"), value.find(" ;"))));
    }
  }
  return values;
}

std::string profile_name(const std::string& given) {
  return first_of({given, variable("AWS_PROFILE"), "default"});
}

status check_region(const std::string& region) {
  if (!has_only(region, "-_"))
    return fail(errc::invalid_argument, "{} is not a region like us-east-1", quote(region));
  return {};
}

} // namespace

status check_settings(const s3_settings& settings) {
  if (settings.endpoints && settings.endpoints->empty())
    return fail(errc::invalid_argument, "the list of S3 endpoints is empty; leave it out instead");
  for (const auto& each : settings.endpoints.value_or(std::vector<std::string>{}))
    if (const auto valid = check_endpoint(each); !valid)
      return about("the list of S3 endpoints", valid.error());
  if (!settings.endpoint.empty())
    TOWPATH_CHECK(check_endpoint(settings.endpoint));
  TOWPATH_CHECK(check_region(settings.region));
  if (settings.size < 4 * kib)
    return fail(errc::invalid_argument,
                "an S3 size of {} holds no block; give it a unit, like 1TiB",
                format_size(settings.size));
  if (!settings.url.empty())
    TOWPATH_CHECK(parse_url(settings.url));
  return {};
}

result<target> find_target(const s3_settings& settings) {
  TOWPATH_CHECK(check_settings(settings));
  TOWPATH_TRY(address, parse_url(settings.url));
  TOWPATH_TRY(config, read_section("AWS_CONFIG_FILE", "config", profile_name(settings.profile)));
  target found{.prefix = address.prefix,
               .region = first_of({settings.region, variable("AWS_REGION"),
                                   variable("AWS_DEFAULT_REGION"), config["region"], "us-east-1"}),
               .profile = settings.profile};
  TOWPATH_CHECK(check_region(found.region));
  const auto& list = settings.endpoints;
  const auto chosen = first_of(
      {list ? (*list)[settings.worker_id % list->size()] : "", settings.endpoint, address.endpoint,
       variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"), config["endpoint_url"]});
  const auto amazon = fmt::format("s3.{}.amazonaws.com", found.region);
  // Amazon's certificate does not cover a name with a dot in it.
  if (chosen.empty() && address.bucket.find('.') == std::string::npos) {
    found.bucket_url = fmt::format("https://{}.{}", address.bucket, amazon);
    return found;
  }
  TOWPATH_TRY(endpoint, check_endpoint(first_of({chosen, "https://" + amazon})));
  found.bucket_url = endpoint + '/' + address.bucket;
  return found;
}

result<access_keys> find_keys(const std::string& profile) {
  access_keys keys{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
                   variable("AWS_SESSION_TOKEN")};
  if (!profile.empty())
    keys = {};
  const auto name = profile_name(profile);
  for (const auto& [path_variable, file] : {std::pair{"AWS_SHARED_CREDENTIALS_FILE", "credentials"},
                                            std::pair{"AWS_CONFIG_FILE", "config"}}) {
    if (!keys.id.empty() || !keys.secret.empty())
      break;
    TOWPATH_TRY(values, read_section(path_variable, file, name));
    keys = {values["aws_access_key_id"], values["aws_secret_access_key"],
            values["aws_session_token"]};
  }
  if (keys.id.empty() || keys.secret.empty())
    return fail(
        errc::invalid_argument,
        "no S3 keys were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put both "
        "in the profile {} of the AWS credentials file",
        quote(name));
  for (const auto& each : {keys.id, keys.session_token})
    if (printable(each) != each)
      return fail(errc::invalid_argument, "the S3 key id or session token has a control character");
  return keys;
}

std::string percent_encode(std::string_view text, bool keep_slashes) {
  std::string encoded;
  for (const char& letter : text)
    if (has_only({&letter, 1}, keep_slashes ? "-._~/" : "-._~"))
      encoded += letter;
    else
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  return encoded;
}

} // namespace towpath::kv::s3
