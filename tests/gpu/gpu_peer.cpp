// The other stage of gpu_process_test. It exits when stdin closes.
//   gpu_peer VARIANT CREDENTIALS BYTES
// For a line "FIRST [BYTES]", it puts a tensor that counts up from FIRST, and prints the metadata.
// For "free", it ends its puts, gives their memory back to the driver, and prints how many of them
// succeeded. For "get METADATA", it prints the last number that it gets.

#include <support/gpu_numbers.hpp>

#include <algorithm>
#include <deque>
#include <iostream>
#include <sstream>

int main(int argc, char** argv) {
  using namespace towpath;
  using namespace std::chrono_literals;
  if (argc != 4)
    return 2;
  const test::with_gpu gpu;
  std::deque<test::gpu_numbers> tensors;
  const auto stage = test::make_lone_relay(argv[1], true, argv[2]);
  std::vector<relay_operation> puts;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "free") {
      const auto done = std::ranges::count_if(puts, [](relay_operation& put) {
        if (!put.wait_for(relay_step::ended, 2s))
          put.cancel();
        return bool{put.wait_for_completion()};
      });
      puts.clear();
      tensors.clear();
      std::cout << done << std::endl;
      continue;
    }
    if (line.starts_with("get ")) {
      const auto offer = test::must(relay_metadata::parse(line.substr(4)));
      test::gpu_numbers got{*gpu.way, offer.bytes()};
      test::must(stage->get_async(offer, {got.view()}, {}).wait_for_completion());
      std::cout << got.fetched().values.back() << std::endl;
      continue;
    }
    std::uint32_t first = 0;
    std::size_t size = 0;
    std::istringstream{line + ' ' + argv[3]} >> first >> size;
    auto& made = tensors.emplace_back(*gpu.way, size, first);
    puts.push_back(stage->put_async({gpu.gpus ? made.here.view() : made.view()}, {}));
    std::cout << puts.back().metadata().serialize() << std::endl;
  }
  return 0;
}
