#include <towpath/kv/tiers/s3/s3_flags.hpp>

#include <towpath/core/setting_values.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/kv/tiers/s3/s3_target.hpp>

namespace towpath::kv::s3 {
namespace {

/// A URL of this kind has no comma, so one can also separate them.
status set_endpoints(s3_settings& into, const std::vector<std::string>& items) {
  auto& all = into.endpoints.emplace();
  all = split(join(items, ","), ',');
  if (all == std::vector<std::string>{""})
    all.clear();
  return {};
}

status expand(const s3_settings& given, std::vector<tier_settings>& tiers) {
  TOWPATH_CHECK(check_settings(given));
  if (given.url.empty())
    return {};
  tiers.push_back({"s3",
                   given.size,
                   {{"url", given.url},
                    {"endpoint", given.endpoint},
                    {"region", given.region},
                    {"profile", given.profile},
                    {"addressing_style", given.addressing_style},
                    {"worker_id", std::to_string(given.worker_id)}}});
  add_list(tiers.back().settings, "endpoints",
           given.endpoints.value_or(std::vector<std::string>{}));
  return {};
}

} // namespace

short_form<s3_settings> flags() {
  return {
      .settings =
          {
              {"s3", "URL", "The S3 tier: s3://BUCKET/PREFIX or http(s)://HOST:PORT/BUCKET/PREFIX",
               set_member<parse_url, &s3_settings::url>},
              {"s3_size", "SIZE", "The most that the S3 tier holds (100GiB)",
               set_member<parse_size, &s3_settings::size>},
              {"s3_endpoint", "URL", "The S3 server (AWS_ENDPOINT_URL, or else Amazon's)",
               set_member<parse_url, &s3_settings::endpoint>},
              {"s3_endpoints", "URL,...",
               "S3 servers, dealt round-robin by worker id; overrides the single one", nullptr,
               set_endpoints},
              {"s3_region", "NAME", "The S3 region (AWS_REGION, or else us-east-1)",
               set_member<parse_text, &s3_settings::region>},
              {"s3_profile", "NAME", "The profile in the AWS files (AWS_PROFILE, or else default)",
               set_member<parse_text, &s3_settings::profile>},
              {"s3_addressing_style", "STYLE",
               "virtual for BUCKET.HOST, path for HOST/BUCKET, or auto (as the AWS files say)",
               set_member<parse_text, &s3_settings::addressing_style>},
              {"worker_id", "N",
               "This node's number on its machine, which picks its S3 endpoint (0)",
               set_member<parse_number, &s3_settings::worker_id>},
          },
      .expand = expand};
}

} // namespace towpath::kv::s3
