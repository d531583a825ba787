#include <towpath/transports/rdma/verbs.hpp>

#include <towpath/core/fail.hpp>

#include <dlfcn.h>

namespace towpath::rdma {
namespace {

result<verbs> open_library() {
  auto* library = ::dlopen("libibverbs.so.1", RTLD_NOW);
  if (library == nullptr)
    return fail(errc::no_capable_backend, "libibverbs is not installed");
  verbs api{};
  const char* missing = nullptr;
  const auto bind = [&]<class Function>(Function& pointer, const char* name) {
    pointer = reinterpret_cast<Function>(::dlsym(library, name));
    missing = pointer == nullptr ? name : missing;
  };
  bind(api.get_device_list, "ibv_get_device_list");
  bind(api.free_device_list, "ibv_free_device_list");
  bind(api.get_device_name, "ibv_get_device_name");
  bind(api.open_device, "ibv_open_device");
  bind(api.close_device, "ibv_close_device");
  bind(api.query_device, "ibv_query_device");
  bind(api.query_port, "ibv_query_port");
  bind(api.query_gid_ex, "_ibv_query_gid_ex");
  bind(api.alloc_pd, "ibv_alloc_pd");
  bind(api.dealloc_pd, "ibv_dealloc_pd");
  bind(api.reg_mr, "ibv_reg_mr");
  bind(api.dereg_mr, "ibv_dereg_mr");
  bind(api.create_comp_channel, "ibv_create_comp_channel");
  bind(api.destroy_comp_channel, "ibv_destroy_comp_channel");
  bind(api.create_cq, "ibv_create_cq");
  bind(api.destroy_cq, "ibv_destroy_cq");
  bind(api.get_cq_event, "ibv_get_cq_event");
  bind(api.ack_cq_events, "ibv_ack_cq_events");
  bind(api.create_qp, "ibv_create_qp");
  bind(api.modify_qp, "ibv_modify_qp");
  bind(api.destroy_qp, "ibv_destroy_qp");
  bind(api.wc_status_str, "ibv_wc_status_str");
  if (missing != nullptr)
    return fail(errc::no_capable_backend, "libibverbs is too old: it lacks {}", missing);
  return api;
}

} // namespace

result<const verbs*> verbs::load() {
  static const auto loaded = open_library();
  TOWPATH_CHECK(loaded);
  return &*loaded;
}

} // namespace towpath::rdma
