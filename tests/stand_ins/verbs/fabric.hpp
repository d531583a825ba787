#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>
#include <vector>

#include <dlfcn.h>

// A stand-in for libibverbs, with the cards that Soft-RoCE cannot be. All of them are in one
// process, where a thread plays the wire and runs requests late, from any queue pair.
namespace towpath::test::verbs {

struct gid_facts {
  /// An IPv6 address, or an IPv4 one like ::ffff:10.0.0.1. Empty leaves a hole in the table.
  std::string address;
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
};

struct card_facts {
  std::string name;
  /// The first one's type tells InfiniBand from RoCE. Only InfiniBand reaches a link-local one.
  std::vector<gid_facts> gids;
  /// Cards reach each other only within one network.
  int network = 0;
  /// As `ibv_port_attr::active_speed`, on four lanes: 32 is 100 Gb/s, and 128 is 400.
  std::uint8_t speed = 128;
  bool up = true;
  bool grh_required = false;
  bool has_reliable_connections = true;
  /// Whether it registers the memory of the GPU's double.
  bool reaches_gpus = true;
  std::uint64_t largest_registration = UINT64_MAX;
  /// Where sysfs is, for a test that has made one.
  std::string sysfs = "/nonexistent";
};

struct card_report {
  /// Of the reads and writes that it has asked for, and of those into or out of a GPU.
  std::uint64_t bytes = 0;
  std::uint64_t gpu_bytes = 0;
  std::size_t registrations = 0;
  std::size_t live_registrations = 0;
  std::uint64_t bytes_with_relaxed_ordering = 0;
  std::size_t live_queue_pairs = 0;
  /// Of the last queue pair that was connected.
  ibv_ah_attr path{};
  std::uint16_t pkey_index = 0;
};

enum class link_state {
  up,
  /// Its port is down, and requests through it run out of retries.
  down,
  /// Requests through it neither succeed nor fail.
  stalled,
};

class fabric {
public:
  /// Null if the process has the real library.
  static fabric* find() {
    void* library = ::dlopen("libibverbs.so.1", RTLD_NOW);
    void* entry = library != nullptr ? ::dlsym(library, "stand_in_fabric") : nullptr;
    return entry != nullptr ? reinterpret_cast<fabric* (*)()>(entry)() : nullptr;
  }

  /// Replaces the cards that are listed. Until then, they are like those of the Soft-RoCE guest.
  virtual void install(const std::vector<card_facts>& cards) = 0;

  virtual void set_link(const std::string& card, link_state state) = 0;

  /// The link goes down after this many more requests. The last of them still takes effect, but its
  /// acknowledgement is lost.
  virtual void cut_link_after(const std::string& card, std::size_t requests) = 0;

  virtual card_report report(const std::string& card) = 0;

protected:
  ~fabric() = default;
};

} // namespace towpath::test::verbs
