#include <towpath/transports/net/spare_descriptor.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>
#include <towpath/core/warnings.hpp>

#include <atomic>

#include <sys/eventfd.h>
#include <sys/socket.h>

namespace towpath {
namespace {

std::atomic<int> spare{-1};
std::atomic<unsigned> holders{0};

void close_spare() {
  const unique_fd closed{spare.exchange(-1)};
}

} // namespace

spare_descriptor::spare_descriptor() {
  ++holders;
  restock();
}

spare_descriptor::~spare_descriptor() {
  if (--holders == 0)
    close_spare();
}

bool spare_descriptor::refuse_next(int listener, int cause) {
  if (cause != EMFILE && cause != ENFILE)
    return false;
  note_warning("shortage", "descriptors", "refused a connection: " + describe_errno(cause));
  close_spare();
  const bool refused = bool{unique_fd{::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)}};
  restock();
  return refused;
}

void spare_descriptor::restock() {
  if (spare >= 0)
    return;
  unique_fd fresh{::eventfd(0, EFD_CLOEXEC)};
  if (int none = -1; spare.compare_exchange_strong(none, fresh.get()))
    static_cast<void>(fresh.release());
}

} // namespace towpath
