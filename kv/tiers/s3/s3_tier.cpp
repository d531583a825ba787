#include <towpath/kv/tiers/s3/s3_tier.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/setting_values.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/warnings.hpp>
#include <towpath/core/wire.hpp>
#include <towpath/kv/kv_call.hpp>
#include <towpath/kv/object_medium.hpp>
#include <towpath/kv/tiers/s3/s3_client.hpp>
#include <towpath/kv/tiers/tier_registry.hpp>

#include <pugixml.hpp>

namespace towpath::kv::s3 {
namespace {

constexpr unsigned parallel_requests = 16;
constexpr std::size_t max_listing_bytes = 16 * mib;

// It follows the user's prefix, and is the format's version.
constexpr std::string_view format_folder = "towpath-1/";

// Each namespace has a folder, so a key has a slash where an object's name has its first dash.
constexpr std::size_t slash_position = 16;

/// Keeps at most `limit` bytes of a reply in `into`.
auto collect(byte_buffer& into, std::size_t limit) {
  return [&into, limit](std::uint64_t position, std::span<const std::byte> bytes) {
    into.resize(position);
    const auto taken = bytes.first(std::min(bytes.size(), limit - position));
    into.insert(into.end(), taken.begin(), taken.end());
    return taken.size() == bytes.size();
  };
}

/// A server that knows only the first version of the listing gives no token, and takes a marker.
status turn_page(const pugi::xml_node& page, s3_request& request) {
  std::string next = page.child_value("NextContinuationToken");
  const bool has_token = !next.empty();
  if (!has_token)
    for (const auto object : page.children("Contents"))
      next = object.child_value("Key");
  auto& position = request.query[has_token ? "continuation-token" : "marker"];
  if (next.empty() || std::exchange(position, next) == next)
    return fail(errc::protocol, "the server's listing does not get past one page");
  return {};
}

class s3_medium final : public object_medium {
public:
  s3_medium(std::unique_ptr<s3_client> client, const target& where)
      : client_(std::move(client)), folder_(where.prefix + std::string{format_folder}),
        bucket_(where.bucket) {}

  medium_traits traits() const override {
    auto made = object_medium::traits();
    made.source = kv_source::s3;
    made.shared_as = bucket_ + '/' + folder_;
    made.orders_in_flight = parallel_requests;
    made.erasures_per_order = std::size_t{16} * parallel_requests;
    return made;
  }

  result<std::vector<std::string>> names(time_point deadline) override {
    std::vector<std::string> found;
    s3_request request{.query = {{"list-type", "2"}, {"prefix", folder_}}, .deadline = deadline};
    for (;;) {
      byte_buffer text;
      request.receive = collect(text, max_listing_bytes);
      TOWPATH_CHECK(client_->send(request));
      pugi::xml_document reply;
      const bool parsed = reply.load_buffer(text.data(), text.size());
      const auto page = reply.child("ListBucketResult");
      if (!parsed || !page)
        return fail(errc::protocol, "the server's listing is not that of an S3 bucket");
      for (const auto object : page.children("Contents"))
        if (const std::string_view key = object.child_value("Key");
            key.starts_with(folder_) &&
            key.find('/', folder_.size()) == folder_.size() + slash_position)
          found.emplace_back(key.substr(folder_.size()))[slash_position] = '-';
      if (!page.child("IsTruncated").text().as_bool())
        return found;
      TOWPATH_CHECK(turn_page(page, request));
    }
  }

  status put(const std::string& name, std::span<const std::byte> bytes) override {
    return client_->send({"PUT", key_of(name), {}, bytes});
  }

  status get(const std::string& name, const object_reader& reader) override {
    return client_->send(
        {.key = key_of(name), .receive = reader.receive, .deadline = reader.deadline});
  }

  status remove(const std::string& name) override {
    return client_->send({"DELETE", key_of(name)});
  }

  result<std::uint64_t> purge(const std::function<bool(const block_space&)>& takes) override {
    TOWPATH_TRY(count, object_medium::purge(takes));
    warn_of_versions();
    return count;
  }

  void interrupt() override { client_->interrupt(); }

private:
  /// A bucket that has ever had versioning keeps the bytes of what is deleted.
  void warn_of_versions() {
    byte_buffer text;
    const auto asked = client_->send({.query = {{"versioning", ""}},
                                      .receive = collect(text, 64 * kib),
                                      .deadline = steady_clock::now() + std::chrono::seconds{2}});
    pugi::xml_document reply;
    reply.load_buffer(text.data(), text.size());
    const std::string_view state = reply.child("VersioningConfiguration").child_value("Status");
    if (!asked)
      note_warning("purge_keeps_versions", "unknown",
                   "cannot tell whether the s3 tier's bucket is versioned, in which case purged "
                   "blocks stay in it as old versions; allow s3:GetBucketVersioning: " +
                       asked.error().message);
    else if (state == "Enabled" || state == "Suspended")
      note_warning("purge_keeps_versions", "s3",
                   "the s3 tier's bucket is versioned, so purged blocks stay in it as old "
                   "versions; add a lifecycle rule that expires noncurrent versions");
  }

  std::string key_of(std::string name) const {
    name[slash_position] = '/';
    return folder_ + name;
  }

  std::unique_ptr<s3_client> client_;
  std::string folder_;
  std::string bucket_;
};

result<s3_settings> settings_of(const tier_settings& tier) {
  const auto& given = tier.settings;
  s3_settings settings{value_in(given, "url"), tier.size, value_in(given, "endpoint"),
                       value_in(given, "region"), value_in(given, "profile")};
  settings.addressing_style = value_in(given, "addressing_style");
  if (settings.url.empty())
    return fail(errc::invalid_argument, "it needs a url, like s3://BUCKET/PREFIX");
  if (auto endpoints = list_in(given, "endpoints"); !endpoints.empty())
    settings.endpoints = std::move(endpoints);
  if (given.contains("worker_id")) {
    TOWPATH_TRY(number, parse_number(given.at("worker_id")));
    settings.worker_id = number;
  }
  return settings;
}

status check(const tier_settings& tier) {
  TOWPATH_TRY(settings, settings_of(tier));
  return check_settings(settings);
}

/// Reads the settings and the keys, and sends nothing yet.
result<std::shared_ptr<medium>> open(const tier_settings& tier) {
  TOWPATH_TRY(settings, settings_of(tier));
  TOWPATH_TRY(where, find_target(settings));
  TOWPATH_TRY(client, s3_client::create(where));
  return std::make_shared<s3_medium>(std::move(client), where);
}

} // namespace

backend s3_backend() {
  return tier_backend(
      {"s3",
       {"url", "endpoint", "endpoints", "region", "profile", "worker_id", "addressing_style"},
       open,
       check,
       10},
      s3_client::unavailable);
}

} // namespace towpath::kv::s3
