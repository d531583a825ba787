#pragma once

#include <towpath/core/backend_constraints.hpp>
#include <towpath/core/result.hpp>

#include <any>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace towpath {

/// One way to do a kind of job: a transport, a storage tier, a kernel.
struct backend {
  std::string kind;
  std::string name;
  /// The highest that can serve a call gets it.
  int priority = 0;
  std::vector<std::string> capabilities;
  /// The operations that it implements, and what each needs.
  std::map<std::string, backend_constraints> operations;
  /// What callers of this kind expect, usually a factory or a table of functions.
  std::any implementation;
  /// Why it cannot work here, if that is known when it is registered.
  std::string unavailable;
};

struct backend_status {
  std::string kind;
  std::string name;
  int priority = 0;
  std::vector<std::string> capabilities;
  std::vector<std::string> operations;
  bool available = false;
  /// Why it is not available. Empty when it is.
  std::string reason;
};

/// The backends that a thread has asked for by name. Work that runs elsewhere takes a copy along.
class backend_choice {
public:
  /// What the `scoped_backend` objects of this thread ask for now.
  static backend_choice current();

  /// This choice, with `name` for `kind`. An empty name means the best by priority.
  backend_choice with(std::string kind, std::string name) const;

  /// The current choice, unless `name` asks for a backend of `kind`.
  static backend_choice current_or(const std::string& kind, const std::string& name) {
    return name.empty() ? current() : current().with(kind, name);
  }

  /// Empty when nothing was asked for.
  std::string name_for(const std::string& kind) const;

private:
  std::map<std::string, std::string> names_;
};

/// Asks for a backend on this thread until the scope ends. Scopes nest.
class scoped_backend {
public:
  scoped_backend(std::string kind, std::string name);

  /// Adopts a choice that was captured on another thread.
  explicit scoped_backend(backend_choice choice);

  scoped_backend(const scoped_backend&) = delete;
  scoped_backend& operator=(const scoped_backend&) = delete;
  ~scoped_backend();

private:
  backend_choice outer_;
};

/// Chooses among backends, and gives a reason for each one that it passes over. Thread-safe.
class backend_registry {
public:
  /// The registry that Towpath itself uses. See also `backends()` in the client.
  static backend_registry& global();

  /// Registering a name again replaces the backend, with a warning, and makes it usable again.
  status add(backend fresh);

  status set_enabled(const std::string& kind, const std::string& name, bool enabled);

  /// Records why a backend cannot work here. An empty reason makes it available again.
  status set_unavailable(const std::string& kind, const std::string& name, std::string reason);

  /// Puts `names` ahead of the other backends of `kind`, in this order.
  status set_priority(const std::string& kind, const std::vector<std::string>& names);

  /// Every backend, by kind and then in order of priority.
  std::vector<backend_status> list() const;

  /// Those that implement `operation`, in order of priority. Unlike `list`, it loads no driver.
  std::vector<std::string> names(const std::string& kind, const std::string& operation) const;

  /// Fails with `not_found` or `not_implemented`.
  result<backend_constraints> constraints(const std::string& kind, const std::string& name,
                                          const std::string& operation) const;

  /// Whether the named backend would take `call`. Fails as `select` does.
  status validate(const std::string& name, const backend_call& call) const;

  /// The backend for `call`. One that `choice` names is used or fails; no other stands in for it.
  /// - `not_found`: no backend has that name, or none is of that kind.
  /// - `not_implemented`: none of the candidates has the operation.
  /// - `no_capable_backend`: none can serve; the message has each one's reason.
  result<std::shared_ptr<const backend>>
  select(const backend_call& call, const backend_choice& choice = backend_choice::current()) const;

  /// What the selected backend holds. Fails with `not_implemented` if that is of another type.
  template <class Implementation>
  result<Implementation>
  implementation(const backend_call& call,
                 const backend_choice& choice = backend_choice::current()) const {
    const auto chosen = select(call, choice);
    if (!chosen)
      return chosen.error();
    if (const auto* held = std::any_cast<Implementation>(&(*chosen)->implementation))
      return *held;
    return error{errc::not_implemented, "the " + call.kind + " backend " + (*chosen)->name +
                                            " holds an implementation of another type"};
  }

  /// Internal. It rises with every change, so a selection holds for as long as it stays the same.
  std::uint64_t revision() const { return revision_; }

private:
  struct entry;
  using table = std::vector<entry>;

  std::shared_ptr<const table> snapshot() const;
  status change(const std::function<status(table&)>& edit);

  // Replaced whole on a change, so that custom rules run with no lock held.
  mutable std::mutex mutex_;
  std::shared_ptr<const table> table_;
  std::atomic<std::uint64_t> revision_{1};
};

} // namespace towpath
