towpath_add_layer(transports
  SOURCES arena.cpp frame_stream.cpp io_actor.cpp ranged_transfer.cpp record_batches.cpp
          relay_completion.cpp relay_metadata.cpp run_transfer.cpp shared_file.cpp transport.cpp
          arena_pins.cpp staged_transfer.cpp mover_reads.cpp mover_transport.cpp
          cuda/cuda_transport.cpp cuda/loan_table.cpp cuda/mapping_cache.cpp cuda/notices.cpp
          nccl/gpu_pair.cpp nccl/link.cpp nccl/nccl_transport.cpp
          net/acceptor.cpp net/address.cpp net/credentials.cpp net/curl.cpp net/openssl.cpp
          net/peer_link.cpp net/spare_descriptor.cpp net/tcp_socket.cpp net/ticket_table.cpp
          net/tls.cpp net/waiter.cpp
          rdma/buffer_ring.cpp rdma/card_choice.cpp rdma/connection.cpp rdma/device.cpp
          rdma/frame_sequence.cpp rdma/guard_check.cpp rdma/queue_pair.cpp rdma/rail.cpp
          rdma/rail_dialer.cpp rdma/rail_host.cpp rdma/rdma_transport.cpp rdma/record_transfer.cpp
          rdma/region.cpp rdma/region_cache.cpp rdma/session.cpp rdma/side_protocol.cpp
          rdma/tensor_pull.cpp rdma/topology.cpp
          shm/channel_opener.cpp shm/frame_pipe.cpp shm/handshake.cpp shm/link.cpp
          shm/shm_transport.cpp shm/tensor_access.cpp shm/unix_socket.cpp
          tcp/data_client.cpp tcp/data_protocol.cpp tcp/data_server.cpp tcp/frame_link.cpp
          tcp/handshake.cpp tcp/stream.cpp tcp/tcp_transport.cpp tcp/transfer_queue.cpp
  API arena_ranges.hpp forwarding_transport.hpp relay_completion.hpp relay_metadata.hpp
      transport.hpp net/tls_context.hpp
  USES towpath::actors
  PRIVATE OpenSSL::SSL ${CMAKE_DL_LIBS})
# Both libraries are loaded at run time.
target_include_directories(towpath_transports SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR}
                           PUBLIC $<BUILD_INTERFACE:${CURL_INCLUDE_DIR}>)
