#include "streams.hpp"

#include <algorithm>

namespace towpath::stand_in {
namespace {

constexpr std::size_t max_pitch = INT32_MAX;

/// What `cuMemAllocPitch` rounds to.
constexpr std::size_t pitch_unit = 512;

/// One end of a copy lies within one allocation or registration, within mappings that follow each
/// other, or wholly in pageable memory. Returns whether it is the last.
bool is_pageable(address start, std::size_t size) {
  const auto* found = region_at(start);
  if (found == nullptr) {
    require(!is_gpu_address(start) && is_mapped(start, size), CUDA_ERROR_INVALID_VALUE,
            "the memory was freed, unmapped or closed");
    require(!overlaps_a_region(start, size), CUDA_ERROR_INVALID_VALUE,
            "only a part of the memory is pinned");
    return true;
  }
  while (found != nullptr && found->origin == region::kind::mapping && found->end() < start + size)
    found = region_at(found->end());
  require(found != nullptr && start + size <= found->end(), CUDA_ERROR_INVALID_VALUE,
          "the copy runs past the end of an allocation or a registration");
  return false;
}

struct side {
  address start;
  std::size_t pitch;
  bool pageable = false;

  std::span<std::byte> rest(const memory_view& memory, std::size_t row, std::size_t done,
                            std::size_t width) const {
    const auto where = start + row * pitch + done;
    return pageable ? std::span{gpu::pointer_to(where), width - done} : memory.rest_from(where);
  }
};

// As with the real driver, a pageable source is read during the call, and a pageable destination
// makes the call wait.
void queue_copy(CUstream_st& stream, side to, side from, std::size_t width, std::size_t rows) {
  if (width == 0 || rows == 0)
    return;
  const auto extent = [&](const side& end) { return (rows - 1) * end.pitch + width; };
  to.pageable = is_pageable(to.start, extent(to));
  from.pageable = is_pageable(from.start, extent(from));
  require(to.pageable || !region_at(to.start)->read_only, CUDA_ERROR_INVALID_VALUE,
          "the destination was registered as read-only");
  require(to.start + width <= from.start || from.start + width <= to.start,
          CUDA_ERROR_INVALID_VALUE, "the two ends overlap");
  if (to.pageable || from.pageable)
    count("pageable copy");
  const auto staged = std::make_shared<std::vector<std::byte>>();
  if (from.pageable) {
    staged->assign(gpu::pointer_to(from.start), gpu::pointer_to(from.start + extent(from)));
    from.start = gpu::address_of(staged->data());
  }
  enqueue(stream, [to, from, width, rows, staged](memory_view& memory) {
    for (std::size_t row = 0; row < rows; ++row)
      for (std::size_t done = 0, piece = 0; done < width; done += piece) {
        const auto into = to.rest(memory, row, done, width);
        const auto source = from.rest(memory, row, done, width);
        piece = std::min({width - done, into.size(), source.size()});
        std::memcpy(into.data(), source.data(), piece);
      }
    return true;
  });
  if (to.pageable && !stream.capturing)
    synchronize(stream);
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath::stand_in;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return call(__func__, needs::context, [&] {
    queue_copy(*stream_at(stream), {to, size}, {from, size}, size, 1);
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rows, CUstream stream) {
  return call(__func__, needs::context, [&] {
    require(rows->srcMemoryType == CU_MEMORYTYPE_UNIFIED &&
                rows->dstMemoryType == CU_MEMORYTYPE_UNIFIED &&
                (rows->srcXInBytes | rows->srcY | rows->dstXInBytes | rows->dstY) == 0,
            CUDA_ERROR_INVALID_VALUE, "the stand-in takes unified addresses with no offsets");
    for (const auto pitch : {rows->srcPitch, rows->dstPitch}) {
      require(pitch >= rows->WidthInBytes && pitch <= max_pitch, CUDA_ERROR_INVALID_VALUE,
              "a pitch is less than the width, or more than the GPU allows");
      require(pitch % pitch_unit == 0 || !is_gpu_address(rows->srcDevice) ||
                  !is_gpu_address(rows->dstDevice),
              CUDA_ERROR_INVALID_VALUE, "within a GPU, only cuMemAllocPitch's pitches are certain");
    }
    queue_copy(*stream_at(stream), {rows->dstDevice, rows->dstPitch},
               {rows->srcDevice, rows->srcPitch}, rows->WidthInBytes, rows->Height);
  });
}
