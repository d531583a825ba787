#include <towpath/actors/inline_unit.hpp>

#include <towpath/actors/thread_setup.hpp>

#include <caf/actor_system.hpp>
#include <caf/resumable.hpp>
#include <caf/scheduler/abstract_coordinator.hpp>

namespace towpath {
namespace {

// An actor with more to do than this goes to the scheduler, so that polling continues.
constexpr std::size_t messages_per_turn = 64;

} // namespace

void inline_unit::exec_later(caf::resumable* job) {
  if (dynamic_cast<never_blocks*>(job) != nullptr)
    jobs_.push_back(job);
  else
    system().scheduler().enqueue(job);
}

void inline_unit::run() {
  prepare_thread_for_actors();
  while (!jobs_.empty()) {
    auto* job = jobs_.front();
    jobs_.pop_front();
    if (job->resume(this, messages_per_turn) == caf::resumable::resume_later)
      system().scheduler().enqueue(job);
    else
      intrusive_ptr_release(job);
  }
}

} // namespace towpath
