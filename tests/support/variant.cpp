#include <support/variant.hpp>

#include <towpath/core/random.hpp>
#include <towpath/transports/net/tcp_socket.hpp>

#include <boost/test/framework.hpp>
#include <boost/test/tree/test_unit.hpp>

#include <filesystem>

#include <netinet/in.h>
#include <sys/socket.h>

namespace towpath::test {

const std::string& variant() {
  const auto& suite = boost::unit_test::framework::master_test_suite();
  static const std::string name = suite.argc > 1 ? suite.argv[1] : "shm";
  return name;
}

const std::string& test_credentials() {
  static const struct folder {
    ~folder() { std::filesystem::remove_all(path); }

    std::string path = std::filesystem::temp_directory_path() / ("towpath-test-" + random_token(8));
  } made;
  return made.path;
}

closed_port::closed_port() : socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&loopback), sizeof loopback) != 0)
    throw std::runtime_error{"cannot bind a port"};
  address = local_address(socket.get()).to_string();
}

} // namespace towpath::test
