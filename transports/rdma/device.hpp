#pragma once

#include <towpath/core/gpu/device.hpp>
#include <towpath/core/rdma_settings.hpp>
#include <towpath/transports/rdma/verbs.hpp>

#include <array>
#include <filesystem>
#include <mutex>

namespace towpath::rdma {

/// A port's address. On RoCE it is an IPv6 address, or an IPv4 address mapped into one.
using gid = std::array<std::uint8_t, 16>;

bool is_ipv4(const gid& address);

/// Deregisters when the last owner lets go.
using registration = std::shared_ptr<ibv_mr>;

/// An active port and the address to use on it. A link that goes down and comes back may have
/// another, so each connection looks it up anew.
struct route {
  std::uint8_t port = 0;
  ibv_port_attr facts{};
  gid address{};
  std::uint8_t gid_index = 0;

  bool is_ethernet() const { return facts.link_layer == IBV_LINK_LAYER_ETHERNET; }
  double gigabits() const;
};

/// One card, which has reliable connections. Thread-safe.
class device : public std::enable_shared_from_this<device> {
public:
  static result<std::shared_ptr<device>> open(const verbs& api, ibv_device& listed,
                                              const rdma_settings& settings);

  /// With `peer`, an address of the same family is preferred.
  result<route> find_route(const gid* peer = nullptr) const;

  /// The last that `find_route` found, so that a card whose link is down keeps its place.
  gid address() const;

  /// `exported` is the dma-buf of a GPU's memory, if it has one.
  result<registration> register_memory(std::span<std::byte> memory, unsigned access,
                                       const gpu::dma_buffer* exported = nullptr) const;

  const verbs* api = nullptr;
  std::string name;
  /// Its folder in sysfs.
  std::filesystem::path folder;
  rdma_settings settings;
  std::shared_ptr<ibv_context> context;
  std::shared_ptr<ibv_pd> domain;
  ibv_device_attr limits{};

private:
  status check_reliable_connections() const;
  status choose_gid(route& into, const gid* peer) const;

  mutable std::mutex mutex_;
  mutable gid address_{};
};

/// The cards of one transport. A card's place in the list names it to peers.
using card_list = std::vector<std::shared_ptr<device>>;

inline constexpr std::size_t max_cards = 32;

} // namespace towpath::rdma
