#include <towpath/python/bindings/pending_call.hpp>

#include <unordered_map>

// Dropping a tensor can run any Python code, and so any of these functions, on any thread. The
// table is therefore whole before anything is dropped, and is read afresh afterwards.
namespace towpath::python {
namespace {

/// A sweep stops after this many calls in a row that go on.
constexpr std::size_t sweep_patience = 8;

struct kept_call {
  pending_call* call;
  nb::object object;
};

/// For all relays and workers of this process.
struct call_table {
  std::vector<kept_call> calls;
  std::unordered_map<std::uint64_t, pending_call*> puts;
  /// Where the next sweep begins.
  std::size_t cursor = 0;
};

// It is never destroyed, since that would come after the interpreter's end.
call_table& table = *new call_table;

bool is_done_with_tensors(const pending_call& call) {
  return call.operation.is_inherited() ||
         call.operation.get()->completion().reached(call.uses_tensors_until);
}

/// Returns the table's reference, if it had one.
nb::object remove(pending_call& call) {
  if (const auto secret = std::exchange(call.secret, {}))
    table.puts.erase(*secret);
  const auto position = std::exchange(call.position, {});
  if (!position)
    return {};
  auto object = std::move(table.calls[*position].object);
  if (*position + 1 != table.calls.size()) {
    table.calls[*position] = std::move(table.calls.back());
    table.calls[*position].call->position = position;
  }
  table.calls.pop_back();
  return object;
}

void drop(pending_call& call) {
  const auto object = remove(call);
  const auto tensors = std::move(call.tensors);
  const auto hold = std::move(call.hold);
}

template <class Test>
void drop_all(Test has_ended) {
  std::vector<kept_call> ended;
  for (const auto& each : table.calls)
    if (has_ended(*each.call))
      ended.push_back(each);
  for (const auto& each : ended)
    drop(*each.call);
}

/// Also notices an end that the relay has not yet reported.
bool is_done_by_now(const pending_call& call) {
  return is_done_with_tensors(call) || call.operation.get()->wait_for(call.uses_tensors_until, {});
}

} // namespace

void keep_in_flight(pending_call& call, nb::handle object) {
  drop_some_ended();
  if (is_done_with_tensors(call))
    return drop(call);
  table.calls.push_back({&call, nb::borrow(object)});
  call.position = table.calls.size() - 1;
  if (call.kind == call_kind::put) {
    call.secret = call.operation.get()->metadata().secret;
    table.puts.insert_or_assign(*call.secret, &call);
  }
}

void let_go(pending_call& call) {
  if ((call.position || !call.tensors.empty()) && is_done_with_tensors(call))
    drop(call);
}

void drop_some_ended() {
  for (std::size_t passed = 0; passed < std::min(sweep_patience, table.calls.size());) {
    if (table.cursor >= table.calls.size())
      table.cursor = 0;
    if (auto& call = *table.calls[table.cursor].call; is_done_with_tensors(call)) {
      drop(call);
      passed = 0;
    } else {
      ++table.cursor;
      ++passed;
    }
  }
}

void drop_ended() {
  drop_all(is_done_with_tensors);
}

void drop_ended_users(nb::handle storage) {
  drop_all([storage](const pending_call& call) {
    return std::ranges::any_of(
               call.tensors, [storage](const tensor& each) { return each.storage.is(storage); }) &&
           is_done_by_now(call);
  });
}

void check_apart_from_put(const std::vector<tensor>& destinations, std::uint64_t secret) {
  const auto found = table.puts.find(secret);
  if (found == table.puts.end())
    return;
  const auto& put = *found->second;
  if (const auto apart = check_views_apart(views_of(destinations), views_of(put.tensors));
      !apart && !is_done_by_now(put))
    unwrap(apart);
}

} // namespace towpath::python
