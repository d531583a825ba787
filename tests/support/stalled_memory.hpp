#pragma once

#include <support/checks.hpp>

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/tensor_view.hpp>

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

namespace towpath::test {

/// Zeros that stop whoever touches them until `resume`, like a mapping of a file on a stalled
/// server.
class stalled_memory {
public:
  static bool is_possible() { return bool{open_faults()}; }

  explicit stalled_memory(std::size_t size) : memory_(must(mapping::anonymous(size))) {
    uffdio_api api{.api = UFFD_API};
    uffdio_register range{{reinterpret_cast<std::uintptr_t>(memory_.data()), size},
                          UFFDIO_REGISTER_MODE_MISSING};
    BOOST_REQUIRE(::ioctl(faults_.get(), UFFDIO_API, &api) == 0 &&
                  ::ioctl(faults_.get(), UFFDIO_REGISTER, &range) == 0);
  }

  void resume() { faults_ = {}; }

  tensor_view view() const {
    return tensor_view::contiguous(memory_.data(), dtype::u32,
                                   {static_cast<std::int64_t>(memory_.size() / 4)});
  }

private:
  static unique_fd open_faults() {
    return unique_fd{static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC))};
  }

  mapping memory_;
  unique_fd faults_ = open_faults();
};

} // namespace towpath::test
