#pragma once

#include "call.hpp"

#include <towpath/core/gpu/device.hpp>

#include <span>

namespace towpath::stand_in {

using gpu::address;

inline constexpr std::size_t page_bytes = 4096;

inline constexpr std::size_t whole_pages(std::size_t size) {
  return (size + page_bytes - 1) / page_bytes * page_bytes;
}

/// Where the bytes of a GPU's allocation are. Each process has one memfd for all of its own, in
/// which no offset is used twice. It is also what an IPC handle holds.
struct storage_name {
  /// Random. The page before the bytes holds it for as long as the allocation lives.
  std::uint64_t stamp;
  std::uint64_t offset;
  std::uint64_t size;
  pid_t process;
  int descriptor;
  int gpu;
};

/// The bytes of a GPU's allocation, mapped at an address that no caller learns.
class storage {
public:
  /// Allocates.
  storage(std::size_t size, int gpu);

  /// Opens what another process has allocated. It outlives that process, but not a free.
  explicit storage(const storage_name& theirs);

  storage(const storage&) = delete;
  storage& operator=(const storage&) = delete;
  ~storage();

  const storage_name& name() const { return name_; }
  std::byte* bytes() const { return mapped_ + page_bytes; }
  bool was_freed() const;
  bool is_open_elsewhere() const;

  /// A descriptor whose position is at one of the bytes.
  unique_fd open_at(std::uint64_t byte) const;

private:
  void map(int descriptor);

  storage_name name_;
  bool owned_;
  std::byte* mapped_ = nullptr;
};

/// A range of addresses that the driver knows of.
struct region {
  enum class kind { allocation, mapping, import, host_allocation, registration };

  kind origin;
  address start;
  std::size_t size;
  CUcontext owner;
  /// Null for host memory.
  std::shared_ptr<storage> backing;
  /// A bit for each GPU whose kernels can reach it.
  unsigned reached_by = 0;
  bool read_only = false;
  unsigned times_opened = 0;
  /// The buffer id, which grows with each region.
  std::uint64_t id = 0;

  address end() const { return start + size; }

  std::byte* bytes_at(address where) const {
    return backing ? backing->bytes() + (where - start) : gpu::pointer_to(where);
  }
};

inline unsigned bit_of(CUcontext context) {
  return 1U << context->gpu;
}

const std::map<address, region>& all_regions();
region& add_region(region made);
void remove_region(address start);

/// The region that has this address, or null.
region* region_at(address where);

/// Fails unless a region of this kind starts here.
region& region_from(address start, region::kind origin, const char* misuse);

bool overlaps_a_region(address start, std::size_t size);
std::uint64_t newest_region();

/// A GPU's addresses are in a range that the CPU may not touch. The lowest free ones are taken, so
/// a new allocation often has the address of one that was freed.
address reserve_addresses(std::size_t size, std::size_t alignment);
void release_addresses(address start);
bool is_gpu_address(address where);

/// The reserved range that has this address, as its start and size, or zeros.
std::pair<address, std::size_t> reservation_at(address where);

/// Memory as one piece of queued work sees it. Any other address is illegal.
class memory_view {
public:
  memory_view(CUcontext context, std::uint64_t newest) : context_(context), newest_(newest) {}

  /// For a kernel.
  std::byte* reach(address where, std::size_t size) {
    for (const auto* each : recent_)
      if (each != nullptr && where >= each->start && where + size <= each->end())
        return each->bytes_at(where);
    return reach_anew(where, size);
  }

  /// For a copy, which needs no peer access: the bytes from here to the end of the region.
  std::span<std::byte> rest_from(address where) const;

private:
  std::byte* reach_anew(address where, std::size_t size);
  const region& live_region(address where) const;

  CUcontext context_;
  /// A region that is younger than the work is not the one that its caller meant.
  std::uint64_t newest_;
  std::array<const region*, 6> recent_{};
  std::size_t misses_ = 0;
};

/// Whether the process still maps all of this host memory.
bool is_mapped(address start, std::size_t size);

} // namespace towpath::stand_in
