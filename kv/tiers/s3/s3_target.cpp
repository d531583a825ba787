#include <towpath/kv/tiers/s3/s3_target.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/paths.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/s3/aws_config.hpp>

#include <algorithm>

#include <unistd.h>

namespace towpath::kv::s3 {
namespace {

constexpr std::size_t max_prefix_bytes = 512;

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

result<host_port> parse_host(const std::string& host) {
  const bool has_port = host.find(':') != std::string::npos && !host.ends_with(']');
  return parse_address(has_port ? host : host + ":80");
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

status check_style(const std::string& style) {
  if (!style.empty() && style != "auto" && style != "path" && style != "virtual")
    return fail(errc::invalid_argument, "the S3 addressing style {} is not auto, path or virtual",
                quote(style));
  return {};
}

result<bool> is_virtual(const target& where, const std::string& given, const aws_profile& profile) {
  const auto style = lower_case(first_of({given, profile["s3.addressing_style"], "auto"}));
  TOWPATH_CHECK(check_style(style));
  // Amazon's certificate does not cover a name with a dot in it, and names have no capitals.
  if (style == "auto")
    return where.endpoint.empty() && where.bucket.find('.') == std::string::npos &&
           lower_case(where.bucket) == where.bucket;
  if (style == "path" || where.endpoint.empty() || !host_of(where.endpoint).is_numeric())
    return style == "virtual";
  // A profile may be meant for other servers too.
  if (given.empty())
    return false;
  return fail(errc::invalid_argument,
              "the addressing style virtual needs an endpoint with a name, unlike {}",
              where.endpoint);
}

result<std::string> ca_bundle_of(const aws_profile& profile) {
  // Most programs follow this variable, but libcurl does not.
  const auto usual = variable("SSL_CERT_FILE");
  return expand_path(first_of({variable("AWS_CA_BUNDLE"), profile["ca_bundle"],
                               ::access(usual.c_str(), R_OK) == 0 ? usual : ""}));
}

} // namespace

status check_region(const std::string& region) {
  if (!has_only(region, "-_"))
    return fail(errc::invalid_argument, "{} is not a region like us-east-1", quote(region));
  return {};
}

result<std::string> check_endpoint(std::string_view url) {
  const auto [scheme, host, path] = split_url(url);
  if ((scheme != "http" && scheme != "https") || !has_only(host, ".-_:[]") ||
      !has_only(path, "/.-_~") || !parse_host(host))
    return fail(errc::invalid_argument, "{} is not an http(s) URL like https://HOST:PORT",
                describe_url(url));
  return scheme + "://" + host + path;
}

host_port host_of(std::string_view url) {
  const auto found = parse_host(split_url(url).host);
  return found ? *found : host_port{};
}

void target::set_region(std::string name) {
  region = std::move(name);
  bucket_url = first_of({endpoint, "https://" + amazon_host("s3", region)});
  if (is_virtual)
    bucket_url.insert(bucket_url.find("://") + 3, bucket + '.');
  else
    bucket_url += '/' + bucket;
}

status check_settings(const s3_settings& settings) {
  if (settings.endpoints && settings.endpoints->empty())
    return fail(errc::invalid_argument, "the list of S3 endpoints is empty; leave it out instead");
  for (const auto& each : settings.endpoints.value_or(std::vector<std::string>{}))
    if (const auto valid = check_endpoint(each); !valid)
      return about("the list of S3 endpoints", valid.error());
  if (!settings.endpoint.empty())
    TOWPATH_CHECK(check_endpoint(settings.endpoint));
  TOWPATH_CHECK(check_region(settings.region));
  TOWPATH_CHECK(check_style(lower_case(settings.addressing_style)));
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
  TOWPATH_TRY(profile, aws_profile::read(settings.profile));
  TOWPATH_TRY(bundle, ca_bundle_of(profile));
  target found{.prefix = address.prefix,
               .profile = settings.profile,
               .ca_bundle = bundle,
               .bucket = address.bucket};
  const auto& list = settings.endpoints;
  if (const auto chosen =
          first_of({list ? (*list)[settings.worker_id % list->size()] : "", settings.endpoint,
                    address.endpoint, profile.endpoint_of("s3")});
      !chosen.empty()) {
    TOWPATH_TRY(endpoint, check_endpoint(chosen));
    found.endpoint = endpoint;
  }
  TOWPATH_TRY(by_name, is_virtual(found, settings.addressing_style, profile));
  found.is_virtual = by_name;
  found.set_region(first_of({settings.region, variable("AWS_REGION"),
                             variable("AWS_DEFAULT_REGION"), profile["region"], "us-east-1"}));
  TOWPATH_CHECK(check_region(found.region));
  return found;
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
