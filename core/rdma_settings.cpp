#include <towpath/core/rdma_settings.hpp>

#include <towpath/core/fail.hpp>

namespace towpath {
namespace {

status check_range(std::string_view name, int value, int lowest, int highest) {
  if (value < lowest || value > highest)
    return fail(errc::invalid_argument, "{} is {}; it must be from {} to {}", name, value, lowest,
                highest);
  return {};
}

} // namespace

status rdma_settings::validate() const {
  TOWPATH_CHECK(check_range("rdma_port", port, 0, 255));
  TOWPATH_CHECK(check_range("rdma_gid_index", gid_index, -1, 255));
  TOWPATH_CHECK(check_range("rdma_traffic_class", traffic_class, 0, 255));
  TOWPATH_CHECK(check_range("rdma_service_level", service_level, 0, 15));
  return check_range("rdma_pkey_index", pkey_index, 0, 65535);
}

} // namespace towpath
