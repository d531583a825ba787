#include <towpath/transports/rdma/verbs.hpp>

#include <towpath/core/os/shared_library.hpp>

namespace towpath::rdma {
namespace {

result<verbs> open_library() {
  shared_library library{"libibverbs.so.1"};
  verbs api{};
  library.bind(api.get_device_list, "ibv_get_device_list");
  library.bind(api.free_device_list, "ibv_free_device_list");
  library.bind(api.get_device_name, "ibv_get_device_name");
  library.bind(api.open_device, "ibv_open_device");
  library.bind(api.close_device, "ibv_close_device");
  library.bind(api.query_device, "ibv_query_device");
  library.bind(api.query_port, "ibv_query_port");
  library.bind(api.query_gid_ex, "_ibv_query_gid_ex");
  library.bind(api.alloc_pd, "ibv_alloc_pd");
  library.bind(api.dealloc_pd, "ibv_dealloc_pd");
  library.bind(api.reg_mr, "ibv_reg_mr");
  library.bind(api.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  library.bind(api.dereg_mr, "ibv_dereg_mr");
  library.bind(api.create_comp_channel, "ibv_create_comp_channel");
  library.bind(api.destroy_comp_channel, "ibv_destroy_comp_channel");
  library.bind(api.create_cq, "ibv_create_cq");
  library.bind(api.destroy_cq, "ibv_destroy_cq");
  library.bind(api.get_cq_event, "ibv_get_cq_event");
  library.bind(api.ack_cq_events, "ibv_ack_cq_events");
  library.bind(api.create_qp, "ibv_create_qp");
  library.bind(api.modify_qp, "ibv_modify_qp");
  library.bind(api.destroy_qp, "ibv_destroy_qp");
  library.bind(api.wc_status_str, "ibv_wc_status_str");
  TOWPATH_CHECK(library.check());
  return api;
}

} // namespace

result<const verbs*> verbs::load() {
  static const auto loaded = open_library();
  TOWPATH_CHECK(loaded);
  return &*loaded;
}

} // namespace towpath::rdma
