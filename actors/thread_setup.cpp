#include <towpath/actors/thread_setup.hpp>

#include <caf/logger.hpp>

namespace towpath {

void prepare_thread_for_actors() {
  constexpr std::size_t probe_bytes = 64 << 10;
  thread_local bool is_prepared = false;
  if (is_prepared)
    return;
  ::operator delete(::operator new(probe_bytes));
  static_cast<void>(caf::logger::current_logger());
  is_prepared = true;
}

} // namespace towpath
