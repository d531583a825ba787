#pragma once

#include <towpath/transports/rdma/verbs.hpp>
#include <towpath/transports/transport.hpp>

#include <map>
#include <mutex>

namespace towpath::rdma {

/// Deregisters when the last owner lets go.
using registration = std::shared_ptr<ibv_mr>;

/// One port of one card, and the memory that is registered with it. Thread-safe.
class device : public std::enable_shared_from_this<device> {
public:
  static result<std::shared_ptr<device>> open(const transport_config& config);

  /// Registers memory, or shares a live registration that covers it. None is kept beyond its
  /// owners: after a munmap it would lead to the old pages. `holder` is the GPU that has the
  /// memory, if one does.
  result<registration> cover(void* data, std::size_t size, int access, gpu::port* holder = nullptr);

  const verbs* api = nullptr;
  std::string name;
  std::shared_ptr<ibv_context> context;
  std::shared_ptr<ibv_pd> domain;
  ibv_device_attr limits{};
  std::uint8_t port = 0;
  ibv_port_attr port_facts{};
  ibv_gid_entry gid{};

private:
  status choose_port(const transport_config& config);
  status choose_gid(int wanted);

  std::mutex mutex_;
  /// By access flags and first address.
  std::map<std::pair<int, std::uintptr_t>, std::weak_ptr<ibv_mr>> live_;
};

} // namespace towpath::rdma
