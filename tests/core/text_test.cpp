#include <support/checks.hpp>

#include <towpath/core/dtype.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>

namespace towpath::test {

BOOST_AUTO_TEST_SUITE(text_test)

BOOST_AUTO_TEST_CASE(sizes_take_binary_and_decimal_units) {
  const std::map<std::string, std::uint64_t> cases{
      {"512MiB", 536870912}, {"4GB", 4000000000}, {"4g", 4294967296}, {" 1.5 GiB ", 1610612736},
      {"4Gi", 4294967296},   {"100", 100},        {"2kb", 2000},      {"7B", 7}};
  for (const auto& [text, bytes] : cases)
    BOOST_CHECK_EQUAL(must(parse_size(text)), bytes);
  for (const auto* text :
       {"", "GiB", "-1g", "1,5g", "1.2.3", "4 gigs", "1e9", "nan", "99999999PiB"})
    BOOST_CHECK(fails(parse_size(text), errc::invalid_argument));
  BOOST_CHECK_EQUAL(format_size(96 * mib), "96 MiB");
  BOOST_CHECK_EQUAL(format_size(1023), "1023 B");
}

BOOST_AUTO_TEST_CASE(times_and_counts_are_checked) {
  BOOST_CHECK(must(parse_duration("250ms")) == 250ms);
  BOOST_CHECK(must(parse_duration("1.5")) == 1500ms);
  BOOST_CHECK(must(parse_duration("2h")) == 2h);
  BOOST_CHECK(fails(parse_duration("soon"), errc::invalid_argument, "\"soon\""));
  BOOST_CHECK(fails(parse_duration("99999999999d"), errc::invalid_argument, "limit"));
  BOOST_CHECK_EQUAL(must(parse_count("3_000", 1, 5000)), 3000U);
  for (const auto* text : {"-1", "0", "5001", "1.0", "", "99999999999999999999999"})
    BOOST_CHECK(fails(parse_count(text, 1, 5000), errc::invalid_argument));
  BOOST_CHECK(deadline_after(time_point{}, duration::max()) > time_point{});
}

BOOST_AUTO_TEST_CASE(printable_keeps_text_and_escapes_the_rest) {
  BOOST_CHECK_EQUAL(printable("größe 模型 🙂"), "größe 模型 🙂");
  BOOST_CHECK_EQUAL(printable("a\nb\x1b[2J"), "a\\x0ab\\x1b[2J");
  BOOST_CHECK_EQUAL(printable("\xff\xc2\x9b\xe6"), "\\xff\\xc2\\x9b\\xe6");
}

BOOST_AUTO_TEST_CASE(nearest_finds_misspellings_and_longer_names) {
  const std::vector<std::string> known{"listen", "memory", "policy", "socket", "socket_mode"};
  BOOST_CHECK_EQUAL(nearest("memroy", known), "memory");
  BOOST_CHECK_EQUAL(nearest("Socket-Mode", known), "socket_mode");
  BOOST_CHECK_EQUAL(nearest("eviction_policy", known), "policy");
}

BOOST_AUTO_TEST_CASE(dtypes_have_names_and_sizes) {
  BOOST_CHECK(must(parse_dtype("bfloat16")) == dtype::bf16);
  BOOST_CHECK(must(parse_dtype("f8_e4m3")) == dtype::f8_e4m3);
  BOOST_CHECK_EQUAL(size_of(dtype::f16), 2U);
  BOOST_CHECK(fails(parse_dtype("half"), errc::invalid_argument, "float16"));
}

BOOST_AUTO_TEST_CASE(a_count_beyond_the_input_allocates_nothing) {
  wire_writer write;
  write(std::uint32_t{0xffffffff}, std::uint64_t{1});
  const auto bytes = write.take();
  wire_reader read{bytes};
  std::vector<std::uint64_t> values;
  read(values);
  BOOST_CHECK(!read.ok());
  BOOST_CHECK_EQUAL(values.capacity(), 0U);
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
