#include <towpath/core/backend_registry.hpp>

#include <towpath/core/copy/copy_plan.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/log.hpp>
#include <towpath/core/os/per_thread.hpp>
#include <towpath/core/plugin.hpp>
#include <towpath/core/text.hpp>

#include <algorithm>
#include <atomic>

namespace towpath {

struct backend_registry::entry {
  std::shared_ptr<const backend> self;
  int priority = 0;
  bool enabled = true;
  std::string unavailable;

  std::optional<std::string> out_of_service() const {
    if (!unavailable.empty())
      return unavailable;
    return enabled ? std::nullopt : std::optional<std::string>{"disabled"};
  }

  /// Why no call at all could be served.
  std::optional<std::string> standing_objection() const {
    if (auto reason = out_of_service())
      return reason;
    std::optional<std::string> reason;
    for (const auto& [name, needs] : self->operations)
      if (reason = needs.machine_objection(); !reason)
        break;
    return reason;
  }

  std::optional<std::string> objection(const backend_call& call) const {
    const auto needs = self->operations.find(call.operation);
    if (needs == self->operations.end())
      return fmt::format("does not implement {}", quote(call.operation));
    if (auto reason = out_of_service())
      return reason;
    for (const auto& capability : call.capabilities)
      if (std::ranges::find(self->capabilities, capability) == self->capabilities.end())
        return fmt::format("lacks the capability {}", quote(capability));
    return needs->second.objection(call);
  }
};

namespace {

backend_choice& thread_choice() {
  return per_thread<backend_choice, scoped_backend>();
}

// Set only in the copy of this file that a plugin has linked.
std::atomic<backend_registry*> host_registry{nullptr};

template <class Table>
auto find_entry(Table& table, const std::string& kind, const std::string& name)
    -> result<decltype(table.data())> {
  for (auto& each : table)
    if (each.self->kind == kind && each.self->name == name)
      return &each;
  std::vector<std::string> known;
  for (const auto& each : table)
    if (each.self->kind == kind)
      known.push_back(each.self->name);
  return fail(errc::not_found, "no {} backend is named {}; known: {}", kind, quote(name),
              known.empty() ? "none" : join(known));
}

} // namespace

backend_choice backend_choice::current() {
  return thread_choice();
}

backend_choice backend_choice::with(std::string kind, std::string name) const {
  auto changed = *this;
  changed.names_[std::move(kind)] = std::move(name);
  return changed;
}

std::string backend_choice::name_for(const std::string& kind) const {
  const auto found = names_.find(kind);
  return found == names_.end() ? std::string{} : found->second;
}

scoped_backend::scoped_backend(std::string kind, std::string name)
    : scoped_backend(thread_choice().with(std::move(kind), std::move(name))) {}

scoped_backend::scoped_backend(backend_choice choice)
    : outer_(std::exchange(thread_choice(), std::move(choice))) {}

scoped_backend::~scoped_backend() {
  thread_choice() = std::move(outer_);
}

void detail::use_registry_of_host(backend_registry& host) {
  host_registry = &host;
}

backend_registry& backend_registry::global() {
  if (auto* host = host_registry.load())
    return *host;
  // Never destroyed, since threads may use it while the process exits.
  static auto* const registry = [] {
    auto* made = new backend_registry;
    for (auto& kernel : copy_backends())
      static_cast<void>(made->add(std::move(kernel)));
    static_cast<void>(made->add(gpu::cuda_backend()));
    return made;
  }();
  return *registry;
}

std::shared_ptr<const backend_registry::table> backend_registry::snapshot() const {
  const std::lock_guard lock{mutex_};
  return table_ ? table_ : std::make_shared<table>();
}

status backend_registry::change(const std::function<status(table&)>& edit) {
  // Declared before the lock, so that a replaced backend is destroyed outside it.
  std::shared_ptr<const table> previous;
  const std::lock_guard lock{mutex_};
  auto edited = table_ ? *table_ : table{};
  TOWPATH_CHECK(edit(edited));
  std::ranges::stable_sort(edited, [](const entry& left, const entry& right) {
    return std::tie(left.self->kind, right.priority) < std::tie(right.self->kind, left.priority);
  });
  previous = std::exchange(table_, std::make_shared<table>(std::move(edited)));
  ++revision_;
  return {};
}

status backend_registry::add(backend fresh) {
  if (fresh.kind.empty() || fresh.name.empty())
    return fail(errc::invalid_argument, "a backend needs a kind and a name");
  const auto priority = fresh.priority;
  auto unavailable = fresh.unavailable;
  const entry added{std::make_shared<backend>(std::move(fresh)), priority, true,
                    std::move(unavailable)};
  return change([&added](table& entries) -> status {
    if (auto old = find_entry(entries, added.self->kind, added.self->name)) {
      log(log_level::warning, "the {} backend {} was registered again; the new one replaces it",
          added.self->kind, quote(added.self->name));
      **old = added;
    } else {
      entries.push_back(added);
    }
    return {};
  });
}

status backend_registry::set_enabled(const std::string& kind, const std::string& name,
                                     bool enabled) {
  return change([&](table& entries) -> status {
    TOWPATH_TRY(found, find_entry(entries, kind, name));
    found->enabled = enabled;
    return {};
  });
}

status backend_registry::set_unavailable(const std::string& kind, const std::string& name,
                                         std::string reason) {
  return change([&](table& entries) -> status {
    TOWPATH_TRY(found, find_entry(entries, kind, name));
    found->unavailable = std::move(reason);
    return {};
  });
}

status backend_registry::set_priority(const std::string& kind,
                                      const std::vector<std::string>& names) {
  return change([&](table& entries) -> status {
    std::int64_t highest = 0;
    for (auto& each : entries) {
      if (each.self->kind == kind) {
        each.priority = each.self->priority;
        highest = std::max<std::int64_t>(highest, each.priority);
      }
    }
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      TOWPATH_TRY(found, find_entry(entries, kind, *name));
      found->priority = static_cast<int>(std::min<std::int64_t>(++highest, INT32_MAX));
    }
    return {};
  });
}

std::vector<backend_status> backend_registry::list() const {
  std::vector<backend_status> rows;
  const auto entries = snapshot();
  for (const auto& each : *entries) {
    const auto reason = each.standing_objection();
    auto& row = rows.emplace_back(backend_status{each.self->kind,
                                                 each.self->name,
                                                 each.priority,
                                                 each.self->capabilities,
                                                 {},
                                                 !reason,
                                                 reason.value_or("")});
    for (const auto& [name, needs] : each.self->operations)
      row.operations.push_back(name);
  }
  return rows;
}

std::vector<std::string> backend_registry::names(const std::string& kind,
                                                 const std::string& operation) const {
  std::vector<std::string> found;
  const auto entries = snapshot();
  for (const auto& each : *entries)
    if (each.self->kind == kind && each.self->operations.contains(operation))
      found.push_back(each.self->name);
  return found;
}

result<backend_constraints> backend_registry::constraints(const std::string& kind,
                                                          const std::string& name,
                                                          const std::string& operation) const {
  const auto entries = snapshot();
  TOWPATH_TRY(found, find_entry(*entries, kind, name));
  const auto needs = found->self->operations.find(operation);
  if (needs == found->self->operations.end())
    return fail(errc::not_implemented, "the {} backend {} does not implement {}", kind, quote(name),
                quote(operation));
  return needs->second;
}

status backend_registry::validate(const std::string& name, const backend_call& call) const {
  TOWPATH_CHECK(select(call, backend_choice{}.with(call.kind, name)));
  return {};
}

result<std::shared_ptr<const backend>>
backend_registry::select(const backend_call& call, const backend_choice& choice) const {
  const auto entries = snapshot();
  const auto wanted = choice.name_for(call.kind);
  if (!wanted.empty())
    TOWPATH_CHECK(find_entry(*entries, call.kind, wanted));
  std::vector<std::string> reasons;
  bool implemented = false;
  for (const auto& each : *entries) {
    if (each.self->kind != call.kind || (!wanted.empty() && each.self->name != wanted))
      continue;
    const auto reason = each.objection(call);
    if (!reason)
      return each.self;
    implemented = implemented || each.self->operations.contains(call.operation);
    reasons.push_back(fmt::format("{}: {}", each.self->name, *reason));
  }
  if (reasons.empty())
    return fail(errc::not_found, "no backend of the kind {} is registered", quote(call.kind));
  return fail(implemented ? errc::no_capable_backend : errc::not_implemented, "{} serve {} ({})",
              wanted.empty() ? fmt::format("no {} backend can", call.kind)
                             : fmt::format("the {} backend that was asked for cannot", call.kind),
              quote(call.operation), join(reasons, "; "));
}

} // namespace towpath
