// Hands a tensor from one stage to another. They are usually two processes, and `text` travels in
// whatever message tells the second that there is work.

#include <towpath/client/relay.hpp>

#include <iostream>

int main() {
  const auto encoder = towpath::create_relay("auto", {.credits = 2, .slot_size_mb = 8});
  const auto decoder = towpath::create_relay("auto", {.credits = 2, .slot_size_mb = 8});
  if (!encoder || !decoder) {
    std::cerr << "error: " << (encoder ? decoder : encoder).error().message << '\n';
    return 1;
  }
  std::vector<float> produced(1 << 20, 0.5F);
  std::vector<float> consumed(produced.size());
  const auto source =
      towpath::tensor_view::contiguous(produced.data(), towpath::dtype::f32, {1024, 1024});
  const auto destination =
      towpath::tensor_view::contiguous(consumed.data(), towpath::dtype::f32, {1024, 1024});

  auto put = (*encoder)->put_async({source}, {.request_id = "r1"});
  const std::string text = put.metadata().serialize();

  const auto metadata = *towpath::relay_metadata::parse(text);
  auto get = (*decoder)->get_async(metadata, {destination}, {.request_id = "r1"});
  for (const auto& outcome : {get.wait_for_completion(), put.wait_for_completion()}) {
    if (!outcome) {
      std::cerr << "error: " << outcome.error().message << '\n';
      return 1;
    }
  }
  std::cout << "relayed over " << (*decoder)->explain(metadata)->transport << '\n';
  return consumed == produced ? 0 : 1;
}
