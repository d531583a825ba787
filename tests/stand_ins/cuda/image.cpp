// NVIDIA does not document these formats. `cuobjdump -elf` prints the same facts.

#include "image.hpp"

#include "call.hpp"

#include <towpath/core/os/shared_library.hpp>

#include <cstring>

#include <elf.h>

namespace towpath::stand_in {
namespace {

struct fatbin_header {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_size;
  std::uint64_t size;
};

struct entry_header {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_size;
  std::uint64_t size;
  std::uint32_t packed_size;
  std::uint32_t unused[2];
  std::uint32_t architecture;
  std::uint64_t name;
  std::uint64_t flags;
  std::uint64_t reserved;
  std::uint64_t unpacked_size;
};

constexpr std::uint32_t fatbin_magic = 0xba55ed50;
constexpr std::uint16_t machine_code = 2;
constexpr std::uint64_t packed_by_lz4 = 0x2000;
constexpr std::uint64_t packed_by_zstd = 0x8000;

enum attribute : std::uint8_t { max_threads = 0x05, parameter = 0x17 };

template <class T>
T read(const char* at) {
  T value{};
  std::memcpy(&value, at, sizeof value);
  return value;
}

/// CUDA 12 packs with LZ4, and CUDA 13 with Zstandard. Package managers need both libraries, so
/// a system has them, but seldom their headers.
std::string unpack(const entry_header& entry, const char* packed) {
  if ((entry.flags & (packed_by_lz4 | packed_by_zstd)) == 0)
    return {packed, entry.size};
  std::string code(entry.unpacked_size, '\0');
  std::size_t size = 0;
  if ((entry.flags & packed_by_zstd) != 0) {
    std::size_t (*expand)(void*, std::size_t, const void*, std::size_t) =
        shared_library{"libzstd.so.1"}.find("ZSTD_decompress");
    size = expand != nullptr ? expand(code.data(), code.size(), packed, entry.packed_size) : 0;
  } else {
    int (*expand)(const char*, char*, int, int) =
        shared_library{"liblz4.so.1"}.find("LZ4_decompress_safe");
    size = expand != nullptr ? expand(packed, code.data(), int(entry.packed_size), int(code.size()))
                             : 0;
  }
  require(size == code.size(), CUDA_ERROR_INVALID_IMAGE,
          "the image is damaged, or libzstd or liblz4 is not installed");
  return code;
}

/// An attribute has a byte for its format, one for its kind, and in one format a size and a value.
kernel_facts read_facts(std::string_view section) {
  constexpr char with_value = 4;
  kernel_facts facts;
  while (section.size() >= 4) {
    const auto word = [&](int at) { return read<std::uint32_t>(&section.at(4 + 4 * at)); };
    const auto kind = read<attribute>(&section[1]);
    if (kind == parameter)
      facts.parameter_sizes[word(1) & 0xffffU] = word(2) >> 18U;
    else if (kind == max_threads)
      facts.max_threads = word(0) * word(1) * word(2);
    section.remove_prefix(4 + (section[0] == with_value ? read<std::uint16_t>(&section[2]) : 0));
  }
  return facts;
}

std::map<std::string, kernel_facts> read_code(std::string_view code) {
  const auto file = read<Elf64_Ehdr>(code.data());
  const auto header = [&](std::size_t index) {
    return read<Elf64_Shdr>(&code.at(file.e_shoff + index * file.e_shentsize));
  };
  constexpr std::string_view prefix = ".nv.info.";
  std::map<std::string, kernel_facts> kernels;
  for (std::size_t index = 0; index < file.e_shnum; ++index) {
    const auto section = header(index);
    const std::string name{&code.at(header(file.e_shstrndx).sh_offset + section.sh_name)};
    if (name.starts_with(prefix))
      kernels[name.substr(prefix.size())] =
          read_facts(code.substr(section.sh_offset, section.sh_size));
  }
  return kernels;
}

} // namespace

std::map<std::string, kernel_facts> read_image(const void* image) {
  const auto* next = static_cast<const char*>(image);
  const auto whole = read<fatbin_header>(next);
  require(whole.magic == fatbin_magic, CUDA_ERROR_INVALID_IMAGE, "the image is not a fatbin");
  next += whole.header_size;
  for (const auto* end = next + whole.size; next < end;) {
    const auto entry = read<entry_header>(next);
    if (entry.kind == machine_code && entry.architecture == compute_capability)
      return read_code(unpack(entry, next + entry.header_size));
    next += entry.header_size + entry.size;
  }
  throw refusal{CUDA_ERROR_NO_BINARY_FOR_GPU, "the image has no machine code for this GPU"};
}

} // namespace towpath::stand_in
