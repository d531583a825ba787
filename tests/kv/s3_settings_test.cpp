#include <support/checks.hpp>
#include <support/temporary_folder.hpp>

#include <towpath/kv/tiers/object_format.hpp>
#include <towpath/kv/tiers/s3/key_sources.hpp>

#include <fstream>

namespace towpath::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): these tests have one thread.
struct private_aws_files {
  private_aws_files() {
    for (const auto* name :
         {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE",
          "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3",
          "AWS_DEFAULT_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE",
          "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"})
      ::unsetenv(name);
    set("AWS_CONFIG_FILE", folder.path() + "/config");
    set("AWS_SHARED_CREDENTIALS_FILE", folder.path() + "/credentials");
  }

  static void set(const char* name, const std::string& value) { ::setenv(name, value.c_str(), 1); }
  void save(const char* file, const char* text) const {
    std::ofstream{folder.path() + '/' + file} << text;
  }

  temporary_folder folder;
};
// NOLINTEND(concurrency-mt-unsafe)

result<kv::s3::access_keys> find_keys() {
  return kv::s3::find_keys({}, [] { return false; });
}

} // namespace

BOOST_FIXTURE_TEST_SUITE(s3_settings_test, private_aws_files)

BOOST_AUTO_TEST_CASE(endpoints_are_dealt_round_robin_and_override_the_single_one) {
  s3_settings settings{
      .url = "http://url:1/bucket/a b/", .endpoint = "http://single:2", .region = "eu-west-1"};
  BOOST_CHECK_EQUAL(must(kv::s3::find_target(settings)).bucket_url, "http://single:2/bucket");
  settings.endpoints = {"http://a:9000/", "HTTPS://[::1]"};
  for (settings.worker_id = 0; settings.worker_id < 5; ++settings.worker_id) {
    const auto found = must(kv::s3::find_target(settings));
    BOOST_CHECK_EQUAL(found.bucket_url, settings.worker_id % 2 == 0 ? "http://a:9000/bucket"
                                                                    : "https://[::1]/bucket");
    BOOST_CHECK(found.prefix == "a b/" && found.region == "eu-west-1");
  }
  BOOST_CHECK(settings.endpoint == "http://single:2" &&
              settings.endpoints->at(0) == "http://a:9000/");
}

BOOST_AUTO_TEST_CASE(a_bad_list_is_an_error_even_for_a_worker_that_would_not_use_the_bad_entry) {
  s3_settings settings{.url = "s3://bucket", .endpoints = std::vector<std::string>{}};
  BOOST_CHECK(fails(kv::s3::find_target(settings), errc::invalid_argument, "is empty"));
  for (const auto* bad :
       {"", "host:9000", "ftp://host", "http://", "http://a b", "http://h:99999", "s3://b"}) {
    settings.endpoints = {"http://good", bad};
    BOOST_CHECK(fails(kv::s3::find_target(settings), errc::invalid_argument, "not an http(s) URL"));
  }
}

BOOST_AUTO_TEST_CASE(a_secret_in_a_url_is_refused_and_not_repeated) {
  for (const s3_settings& settings :
       {s3_settings{"http://id:hunter2@host/bucket"}, s3_settings{"s3://id:hunter2@bucket"},
        s3_settings{"http://id:hunter2/x@host/bucket"},
        s3_settings{.url = "s3://b", .endpoint = "https://host/?key=hunter2"}}) {
    const auto found = kv::s3::find_target(settings);
    BOOST_CHECK(!found && found.error().message.find("hunter2") == std::string::npos);
  }
}

BOOST_AUTO_TEST_CASE(variables_beat_the_files_which_are_read_as_people_save_them) {
  BOOST_CHECK(fails(find_keys(), errc::invalid_argument, "AWS_ACCESS_KEY_ID"));
  save("credentials",
       "\xef\xbb\xbf[default]\r\n# old\r\naws_access_key_id=one\r\n\r\n"
       "  AWS_SECRET_ACCESS_KEY = a=b/c#d  \r\n[ work ]\naws_access_key_id = two ; why\n"
       "aws_secret_access_key = s\naws_session_token = t");
  save("config", "[profile work]\nregion = ap-south-1\n");
  BOOST_CHECK(must(find_keys()) == (kv::s3::access_keys{"one", "a=b/c#d"}));
  set("AWS_PROFILE", "work");
  BOOST_CHECK(must(find_keys()) == (kv::s3::access_keys{"two", "s", "t"}));
  BOOST_CHECK_EQUAL(must(kv::s3::find_target({"s3://b/p"})).bucket_url,
                    "https://b.s3.ap-south-1.amazonaws.com");
  set("AWS_ACCESS_KEY_ID", "three");
  set("AWS_SECRET_ACCESS_KEY", "x");
  set("AWS_ENDPOINT_URL", "http://local:9000");
  BOOST_CHECK(must(find_keys()) == (kv::s3::access_keys{"three", "x"}));
  BOOST_CHECK_EQUAL(must(kv::s3::find_target({"s3://b/p"})).bucket_url, "http://local:9000/b");
}

BOOST_AUTO_TEST_CASE(the_addressing_style_comes_from_the_setting_or_else_from_the_profile) {
  const auto url_for = [](const char* endpoint, const char* style, const char* bucket = "s3://b") {
    const auto found =
        kv::s3::find_target({.url = bucket, .endpoint = endpoint, .addressing_style = style});
    return found ? found->bucket_url : found.error().message;
  };
  BOOST_TEST(url_for("https://host:1", "virtual") == "https://b.host:1");
  BOOST_TEST(url_for("", "path") == "https://s3.us-east-1.amazonaws.com/b");
  BOOST_TEST(url_for("", "", "s3://a.b") == "https://s3.us-east-1.amazonaws.com/a.b");
  BOOST_TEST(url_for("http://10.0.0.1", "virtual").find("with a name") != std::string::npos);
  BOOST_TEST(url_for("", "dns").find("auto, path or virtual") != std::string::npos);
  save("config", "[default]\ns3 =\n  addressing_style = virtual\nsqs =\n\tendpoint_url = http://q\n"
                 "region = 'cn-north-1'\n[profile \"my own\"]\nservices = mine\n[services mine]\n"
                 "s3 =\n  endpoint_url = http://own:9\n");
  BOOST_TEST(url_for("https://host", "") == "https://b.host");
  BOOST_TEST(url_for("https://host", "auto") == "https://host/b");
  BOOST_TEST(url_for("http://[::1]:2", "") == "http://[::1]:2/b");
  BOOST_TEST(url_for("", "") == "https://b.s3.cn-north-1.amazonaws.com.cn");
  set("AWS_PROFILE", "my own");
  BOOST_TEST(url_for("", "") == "http://own:9/b");
}

BOOST_AUTO_TEST_CASE(a_credential_process_gives_its_time_in_any_zone) {
  for (const std::string time : {"2030-01-01T00:00:00Z", "2030-01-01T00:00:00.123456+00:00",
                                 "2030-01-01T05:30:00+05:30", "2029-12-31 16:00:00-0800"}) {
    save("keys", (R"({"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": ")" +
                  time + "\"}")
                     .c_str());
    save("config", ("[default]\ncredential_process = cat '" + folder.path() + "/keys'").c_str());
    BOOST_CHECK(must(find_keys()).expires_at == wall_time{1893456000s});
  }
}

BOOST_AUTO_TEST_CASE(only_our_own_names_are_taken_for_blocks) {
  const kv::object_name name{0xab, {{1, 2}}, {}, wall_time{5ms}};
  const auto text = name.to_string();
  BOOST_CHECK(kv::object_name::parse(text) == name);
  for (const auto& other :
       {text + ".bak", text.substr(1), text.substr(0, text.size() - 1), std::string{}})
    BOOST_CHECK(!kv::object_name::parse(other));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
