// The sender of gpu_process_test. It exits when stdin closes.
//   gpu_peer VARIANT CREDENTIALS BYTES
// For a line with a number, it puts a tensor on the GPU that counts up from there, and prints the
// metadata. For "free", it waits for its puts, gives their memory back to the driver, and prints
// how many of them succeeded.

#include <support/gpu_numbers.hpp>

#include <deque>
#include <iostream>

int main(int argc, char** argv) {
  using namespace towpath;
  if (argc != 4)
    return 2;
  std::deque<test::gpu_numbers> tensors;
  const auto stage = test::make_lone_relay(argv[1], true, argv[2]);
  const auto way = test::must(gpu::open({device_kind::cuda}));
  std::vector<relay_operation> puts;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "free") {
      const auto done = std::ranges::count_if(
          puts, [](relay_operation& put) { return bool{put.wait_for_completion()}; });
      puts.clear();
      tensors.clear();
      std::cout << done << std::endl;
      continue;
    }
    const auto view = tensors.emplace_back(*way, std::stoul(argv[3]), std::stoi(line)).view();
    std::cout << puts.emplace_back(stage->put_async({view}, {})).metadata().serialize()
              << std::endl;
  }
  return 0;
}
