// The other process of the relay's fault tests. It exits when stdin closes.
//   relay_peer VARIANT CREDENTIALS BYTES
// For a line "put", it puts and prints the metadata; "put_small" puts a 32nd of the bytes. For a
// line of metadata, it starts a get, and stops itself once the first bytes have arrived. Afterwards
// it says whether the get failed, and whether the numbers count up.

#include <support/relays.hpp>

#include <csignal>
#include <iostream>

int main(int argc, char** argv) {
  using namespace towpath;
  if (argc != 4)
    return 2;
  const auto size = std::stoul(argv[3]);
  const auto stage = test::make_relay(
      argv[1], true,
      {.slot_size_mb = static_cast<double>(size) / test::one_mib, .credentials = argv[2]});
  test::numbers data{size, 1};
  std::vector<relay_operation> operations;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "put" || line == "put_small") {
      auto view = data.view();
      view.shape[0] /= line == "put" ? 1 : 32;
      std::cout << operations.emplace_back(stage->put_async({view}, {})).metadata().serialize()
                << std::endl;
      continue;
    }
    const std::atomic_ref first{data.values.front() = 0};
    operations.push_back(
        stage->get_async(test::must(relay_metadata::parse(line)), {data.view()}, {}));
    while (first == 0)
      std::this_thread::yield();
    const std::uint32_t began_with = first;
    static_cast<void>(::raise(SIGSTOP));
    if (operations.back().wait_for_completion())
      std::cout << (data == test::numbers{size, began_with} ? "ok" : "wrong") << std::endl;
    else
      std::cout << "failed" << std::endl;
  }
  return 0;
}
