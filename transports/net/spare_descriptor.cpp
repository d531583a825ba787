#include <towpath/transports/net/spare_descriptor.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/warnings.hpp>

#include <sys/eventfd.h>
#include <sys/socket.h>

namespace towpath {

bool spare_descriptor::refuse_next(int listener, int cause) {
  if (cause != EMFILE && cause != ENFILE)
    return false;
  note_warning("shortage", "descriptors", "refused a connection: " + describe_errno(cause));
  spare_ = {};
  const bool refused = bool{unique_fd{::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)}};
  restock();
  return refused;
}

void spare_descriptor::restock() {
  if (!spare_)
    spare_ = unique_fd{::eventfd(0, EFD_CLOEXEC)};
}

} // namespace towpath
