#include <support/random_tensors.hpp>
#include <support/relays.hpp>

#include <towpath/client/backends.hpp>

#include <algorithm>

namespace towpath::test {

BOOST_FIXTURE_TEST_SUITE(relay_test, two_stages)

BOOST_AUTO_TEST_CASE(tensors_of_no_elements_and_of_more_than_a_slot_arrive) {
  for (const std::size_t size : {0U, 4U, 32768U, 32772U, 3U << 20U, 4U << 20U})
    BOOST_CHECK(hands_over(size));
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(a_tensor_larger_than_the_pool_arrives_or_is_refused_with_both_sizes) {
  numbers source{5 * one_mib, 1};
  numbers got{5 * one_mib};
  const auto* both_sizes = "5 MiB does not fit the relay's pool of 4 MiB";
  BOOST_CHECK(fails(sender->put_async({source.view()}, {.stage = true}).wait_for_admission(),
                    errc::out_of_memory, both_sizes));
  auto put = sender->put_async({source.view()}, {});
  const auto outcome = get(put, got);
  if (variant() == "staged")
    BOOST_CHECK(fails(outcome, errc::out_of_memory, both_sizes) &&
                fails(put.wait_for_completion(), errc::out_of_memory));
  else
    BOOST_CHECK(outcome && got == source);
}

BOOST_AUTO_TEST_CASE(random_shapes_strides_and_dtypes_equal_a_naive_copy) {
  seeded dice;
  for (int round = 0; round < rounds(200); ++round) {
    const auto count = 1 + dice.below(3);
    std::vector<bytes> from_storage(count);
    std::vector<bytes> to_storage(count);
    std::vector<bytes> expected;
    std::vector<tensor_view> from;
    std::vector<tensor_view> to;
    for (int index = 0; index < count; ++index) {
      const auto type = static_cast<dtype>(1 + dice.below(17));
      std::vector<std::int64_t> shape(dice.below(4));
      for (auto& size : shape)
        size = dice.below(30) == 0 ? 0 : 1 + dice.below(&size == &shape.back() ? 1200 : 6);
      if (round % 50 == 7 && index == 0)
        shape = {201, static_cast<std::int64_t>(13'000 / size_of(type))};
      from.push_back(dice.scatter(type, shape, from_storage[index]));
      to.push_back(dice.scatter(type,
                                dice.below(8) == 0 ? std::vector{from.back().elements()} : shape,
                                to_storage[index]));
      expected.push_back(after_naive_copy(to_storage[index], to_storage[index].data(), to.back(),
                                          flatten(from.back())));
    }
    auto put = sender->put_async(from, {.stage = dice.below(4) == 0});
    must(receiver->get_async(must(relay_metadata::parse(put.metadata().serialize())), to, {})
             .wait_for_completion());
    must(put.wait_for_completion());
    BOOST_REQUIRE_MESSAGE(to_storage == expected, "round " << round);
  }
}

BOOST_AUTO_TEST_CASE(a_destination_that_does_not_match_is_an_error_and_the_put_survives) {
  numbers source{one_mib, 1};
  numbers small{one_mib - 4};
  numbers got{one_mib};
  auto put = sender->put_async({source.view()}, {});
  auto floats = got.view();
  floats.type = dtype::f32;
  BOOST_CHECK(fails(get(put, small), errc::invalid_argument, "[262144] into uint32 [262143]"));
  BOOST_CHECK(fails(receiver->get_async(put.metadata(), {floats}, {}).wait_for_completion(),
                    errc::invalid_argument, "float32"));
  BOOST_CHECK(small == numbers{one_mib - 4} && got == numbers{one_mib});
  BOOST_CHECK(get(put, got) && put.wait_for_completion());
}

BOOST_AUTO_TEST_CASE(credit_is_counted_in_bytes_and_granted_in_order) {
  numbers tiny{16, 1};
  numbers large{3 * one_mib, 1};
  numbers got{3 * one_mib};
  std::vector<relay_operation> unread;
  for (int count = 0; count < 100; ++count)
    must(unread.emplace_back(sender->put_async({tiny.view()}, {})).wait_for_admission());
  auto first = sender->put_async({large.view()}, {});
  must(first.wait_for_admission());
  BOOST_CHECK(fails(sender->put_async({large.view()}, {.timeout = 30ms}).wait_for_admission(),
                    errc::timeout, "of the pool's 4 MiB"));
  auto second = sender->put_async({large.view()}, {});
  BOOST_CHECK(!second.wait_for(relay_step::admitted, 20ms));
  auto early_get = receiver->get_async(second.metadata(), {got.view()}, {});
  first.cancel();
  BOOST_CHECK(early_get.wait_for_completion() && second.wait_for_completion() && got == large);
  BOOST_CHECK(fails(first.wait_for_completion(), errc::cancelled));
}

BOOST_AUTO_TEST_CASE(a_staged_put_frees_its_source_at_once) {
  numbers source{3 * one_mib, 1};
  numbers got{3 * one_mib};
  auto put = sender->put_async({source.view()}, {.stage = true});
  must(put.wait_for_completion());
  std::ranges::fill(source.values, 0);
  BOOST_CHECK(get(put, got) && got == numbers(3 * one_mib, 1));
  BOOST_CHECK(all_credit_is_back());
  must(sender->put_async({source.view()}, {.stage = true, .timeout = 2s}).wait_for_admission());
  BOOST_CHECK(all_credit_is_back());
}

BOOST_AUTO_TEST_CASE(each_named_rank_gets_the_tensor_once) {
  numbers source{one_mib, 1};
  numbers got{one_mib};
  BOOST_CHECK(fails(sender->put_async({}, {.dst_ranks = {4}}).wait_for_admission(),
                    errc::invalid_argument, "world of 4"));
  auto put = sender->put_async({source.view()}, {.dst_ranks = {1, 2}});
  must(get(put, got));
  BOOST_CHECK(fails(get(put, got), errc::stale_handle));
  receiver = stage(false, {.rank = 3});
  BOOST_CHECK(fails(get(put, got), errc::invalid_argument, "not for rank 3"));
  BOOST_CHECK(!put.wait_for(relay_step::ended, {}));
  receiver = stage(false, {.rank = 2});
  numbers other{one_mib};
  BOOST_CHECK(get(put, other) && put.wait_for_completion() && other == source);
}

BOOST_AUTO_TEST_CASE(a_pooled_tensor_takes_no_more_credit_and_is_lent_without_a_copy) {
  auto allocation = sender->allocate_async(dtype::u8, {1024, 4096}, 10s);
  must(allocation.wait_for_completion());
  auto pooled = allocation.completion().take_tensors();
  auto* own = static_cast<char*>(pooled.views[0].data);
  own[5] = 'a';
  auto put = sender->put_async(pooled.views, {});
  auto borrow = receiver->borrow_async(put.metadata(), {});
  if (!shares_memory()) {
    BOOST_CHECK(fails(borrow.wait_for_completion(), errc::not_implemented, "only shared memory"));
    return;
  }
  must(borrow.wait_for_completion());
  auto lent = borrow.completion().take_tensors();
  own[6] = 'b';
  BOOST_CHECK_EQUAL(std::string(static_cast<const char*>(lent.views[0].data) + 5, 2), "ab");
  BOOST_CHECK(fails(put.wait_for_completion(20ms), errc::timeout));
  pooled = {};
  BOOST_CHECK(sender->stats().used_bytes == 4 * one_mib &&
              sender->stats().quarantined_bytes == 4 * one_mib);
  lent = {};
  BOOST_CHECK(all_credit_is_back());

  numbers source{3 * one_mib, 1};
  put = sender->put_async({source.view()}, {});
  borrow = receiver->borrow_async(put.metadata(), {});
  must(borrow.wait_for_completion());
  BOOST_CHECK(flatten(borrow.completion().take_tensors().views[0]) == flatten(source.view()));
  BOOST_CHECK(put.wait_for_completion());
}

BOOST_AUTO_TEST_CASE(cleanup_ends_one_request_and_close_drains_the_rest) {
  numbers source{one_mib, 1};
  numbers got{one_mib};
  auto doomed = sender->put_async({source.view()}, {.request_id = "a"});
  auto spared = sender->put_async({source.view()}, {.request_id = "b"});
  sender->cleanup("a");
  BOOST_CHECK(fails(doomed.completion().outcome(), errc::cancelled, "\"a\""));
  BOOST_CHECK(fails(get(doomed, got), errc::stale_handle));
  {
    const std::jthread closer{[this] { sender->close(30s); }};
    BOOST_CHECK(eventually([this] {
      return fails(sender->put_async({}, {.timeout = 0s}).wait_for_completion(), errc::cancelled,
                   "closed");
    }));
    must(get(spared, got));
    BOOST_CHECK(got == source);
  }
  BOOST_CHECK(spared.wait_for_completion());
}

BOOST_AUTO_TEST_CASE(metadata_that_is_malformed_or_altered_gets_a_named_error) {
  numbers source{one_mib, 1};
  numbers got{2 * one_mib};
  const auto put = sender->put_async({source.view()}, {});
  const auto text = put.metadata().serialize();
  for (std::size_t at = 0; at < text.size(); ++at) {
    auto altered = text;
    altered[at] = altered[at] == '1' ? '2' : '1';
    BOOST_REQUIRE(fails(relay_metadata::parse(altered), errc::invalid_argument, "malformed"));
    BOOST_REQUIRE(
        fails(relay_metadata::parse(text.substr(0, at)), errc::invalid_argument, "malformed"));
  }
  auto larger = put.metadata();
  larger.tensors[0].shape[0] *= 2;
  auto guessed = larger;
  ++guessed.secret;
  BOOST_CHECK(fails(receiver->get_async(guessed, {got.view()}, {}).wait_for_completion(),
                    errc::stale_handle));
  BOOST_CHECK(fails(receiver->get_async(larger, {got.view()}, {}).wait_for_completion(),
                    errc::invalid_argument, "does not describe"));
  BOOST_CHECK(got == numbers{2 * one_mib});
}

BOOST_AUTO_TEST_CASE(auto_takes_the_best_path_that_the_sender_offers_and_says_why) {
  receiver = must(create_relay(
      "auto", {.slot_size_mb = 1, .credentials = test_credentials(), .rdma_device = "rxe1"}));
  BOOST_CHECK(hands_over(one_mib));
  const auto route = must(receiver->explain(sender->put_async({}, {}).metadata()));
  BOOST_CHECK_EQUAL(route.transport, shares_memory()       ? "shm"
                                     : variant() == "rdma" ? "rdma"
                                                           : "tcp");
  BOOST_CHECK_EQUAL(
      std::ranges::count(route.reasons, "shm: " + sender->put_async({}, {}).metadata().address +
                                            R"(: it does not offer the transport "shm")"),
      shares_memory() ? 0 : 1);
}

BOOST_AUTO_TEST_CASE(types_come_from_the_registry_and_bad_options_are_refused) {
  BOOST_CHECK(
      fails(create_relay("pigeon"), errc::not_found, "known: auto, cuda, shm, rdma, nccl, tcp"));
  const relay_factory mine = [](const relay_options& options) {
    return stage(true, {.credits = 2 * options.credits});
  };
  must(backends().add(
      {.kind = "relay", .name = "mine", .operations = {{"create", {}}}, .implementation = mine}));
  BOOST_CHECK_EQUAL(must(create_relay("mine", {.credits = 1}))->stats().pool_bytes, 2 * one_mib);
  BOOST_CHECK(fails(create_relay("shm", {.credits = 0}), errc::invalid_argument, "credits"));
  BOOST_CHECK(fails(create_relay("shm", {.device = {device_kind::cuda}}), errc::no_capable_backend,
                    "cuda"));
  BOOST_CHECK(fails(create_relay("shm", {.credits = 1 << 24, .credentials = test_credentials()}),
                    errc::out_of_memory, "available"));
  BOOST_CHECK(fails(
      create_relay("rdma",
                   {.slot_size_mb = 1, .credentials = test_credentials(), .rdma_gid_index = 999}),
      errc::no_capable_backend));
}

BOOST_AUTO_TEST_SUITE_END()

} // namespace towpath::test
