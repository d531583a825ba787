// The other process of the relay's fault tests. It exits when stdin closes.
//   relay_peer VARIANT CREDENTIALS BYTES
// For a line "put", it puts and prints the metadata; "put_small" puts a 32nd of the bytes. For a
// line of metadata, it starts a get, and stops itself once the first bytes have arrived. Afterwards
// it says whether the get failed, and whether the numbers count up. For "put_and_exec", it puts,
// and then becomes a program that has other bytes at the same address, and prints the metadata.

#include <support/relays.hpp>

#include <csignal>
#include <cstring>
#include <iostream>

#include <poll.h>
#include <sys/mman.h>

namespace {

constexpr std::int64_t fixed_bytes = 64 << 10;

void* map_at_fixed_address(int fill) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is free, also under the sanitizers.
  auto* wanted = reinterpret_cast<void*>(std::uintptr_t{0x7000'0000});
  if (::mmap(wanted, fixed_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
      wanted)
    std::abort();
  return std::memset(wanted, fill, fixed_bytes);
}

void await_end_of_input() {
  pollfd input{STDIN_FILENO, 0, 0};
  ::poll(&input, 1, -1);
}

[[noreturn]] void put_and_exec(towpath::relay& stage) {
  const auto put = stage.put_async({towpath::tensor_view::contiguous(
                                       map_at_fixed_address(1), towpath::dtype::u8, {fixed_bytes})},
                                   {});
  static_cast<void>(stage.stats());
  // The child keeps the sockets open, so the receiver sees nothing change.
  if (::fork() == 0)
    await_end_of_input();
  else
    ::execl("/proc/self/exe", "relay_peer", put.metadata().serialize().c_str(), nullptr);
  ::_exit(0);
}

} // namespace

int main(int argc, char** argv) {
  using namespace towpath;
  if (argc == 2) {
    map_at_fixed_address(2);
    std::cout << argv[1] << std::endl;
    await_end_of_input();
    return 0;
  }
  if (argc != 4)
    return 2;
  const auto size = std::stoul(argv[3]);
  const auto stage = test::make_relay(
      argv[1], true,
      {.slot_size_mb = static_cast<double>(size) / test::one_mib, .credentials = argv[2]});
  test::numbers data{size, 1};
  std::vector<relay_operation> operations;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "put_and_exec")
      put_and_exec(*stage);
    if (line == "put" || line == "put_small") {
      auto view = data.view();
      view.shape[0] /= line == "put" ? 1 : 32;
      auto& put = operations.emplace_back(stage->put_async({view}, {}));
      // A put that has its credit at once is then ready to be read.
      static_cast<void>(stage->stats());
      std::cout << put.metadata().serialize() << std::endl;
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
