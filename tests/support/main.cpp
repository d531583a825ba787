#include <support/gpus.hpp>

#include <towpath/transports/net/tcp_socket.hpp>

#include <boost/test/unit_test.hpp>

#include <iostream>

int main(int argc, char** argv) {
  if (std::string_view{argv[argc - 1]} == "ipv6" && !towpath::tcp_listen({"::1", 0})) {
    std::cout << "SKIPPED " << argv[0] << " ipv6: this machine has no IPv6 loopback\n";
    return 77;
  }
  if (const auto reason = towpath::test::missing_driver()) {
    if (towpath::test::wants_stand_in()) {
      std::cout << "The stand-in for the CUDA driver does not work: " << *reason << '\n';
      return 1;
    }
    std::cout << "SKIPPED";
    for (const auto* word : std::span{argv, argv + argc})
      std::cout << ' ' << word;
    std::cout << " on a real GPU (scripts/test gpu): " << *reason << '\n';
    return 77;
  }
  return boost::unit_test::unit_test_main([] { return true; }, argc, argv);
}
