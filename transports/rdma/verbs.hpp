#pragma once

#include <towpath/core/os/shared_library.hpp>

#include <infiniband/verbs.h>

#include <memory>

namespace towpath::rdma {

/// libibverbs, loaded at run time so that a machine without it still starts. The calls on the data
/// path are inline in its header, and need no symbol.
struct verbs {
  shared_library library{"libibverbs.so.1"};

  ibv_device** (*get_device_list)(int*) = library.find("ibv_get_device_list");
  void (*free_device_list)(ibv_device**) = library.find("ibv_free_device_list");
  const char* (*get_device_name)(ibv_device*) = library.find("ibv_get_device_name");
  ibv_context* (*open_device)(ibv_device*) = library.find("ibv_open_device");
  int (*close_device)(ibv_context*) = library.find("ibv_close_device");
  int (*query_device)(ibv_context*, ibv_device_attr*) = library.find("ibv_query_device");
  int (*query_port)(ibv_context*, std::uint8_t, ibv_port_attr*) = library.find("ibv_query_port");
  int (*query_gid_ex)(ibv_context*, std::uint32_t, std::uint32_t, ibv_gid_entry*, std::uint32_t,
                      std::size_t) = library.find("_ibv_query_gid_ex");
  ibv_pd* (*alloc_pd)(ibv_context*) = library.find("ibv_alloc_pd");
  int (*dealloc_pd)(ibv_pd*) = library.find("ibv_dealloc_pd");
  /// Unlike `ibv_reg_mr`, it keeps optional flags such as relaxed ordering.
  ibv_mr* (*reg_mr_iova2)(ibv_pd*, void*, std::size_t, std::uint64_t,
                          unsigned) = library.find("ibv_reg_mr_iova2");
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int,
                           int) = library.find("ibv_reg_dmabuf_mr");
  int (*dereg_mr)(ibv_mr*) = library.find("ibv_dereg_mr");
  ibv_comp_channel* (*create_comp_channel)(ibv_context*) = library.find("ibv_create_comp_channel");
  int (*destroy_comp_channel)(ibv_comp_channel*) = library.find("ibv_destroy_comp_channel");
  ibv_cq* (*create_cq)(ibv_context*, int, void*, ibv_comp_channel*,
                       int) = library.find("ibv_create_cq");
  int (*destroy_cq)(ibv_cq*) = library.find("ibv_destroy_cq");
  int (*get_cq_event)(ibv_comp_channel*, ibv_cq**, void**) = library.find("ibv_get_cq_event");
  void (*ack_cq_events)(ibv_cq*, unsigned) = library.find("ibv_ack_cq_events");
  ibv_qp* (*create_qp)(ibv_pd*, ibv_qp_init_attr*) = library.find("ibv_create_qp");
  int (*modify_qp)(ibv_qp*, ibv_qp_attr*, int) = library.find("ibv_modify_qp");
  int (*destroy_qp)(ibv_qp*) = library.find("ibv_destroy_qp");
  const char* (*wc_status_str)(ibv_wc_status) = library.find("ibv_wc_status_str");
};

/// Null stays null.
template <class T>
std::shared_ptr<T> owned(T* object, int (*destroy)(T*)) {
  return object == nullptr ? nullptr : std::shared_ptr<T>{object, destroy};
}

} // namespace towpath::rdma
