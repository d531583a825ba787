towpath_add_layer(kv
  SOURCES block_geometry.cpp call_gpus.cpp client_actor.cpp client_session.cpp key_table.cpp kv_keys.cpp
          kv_model.cpp kv_pools.cpp kv_tensors.cpp namespace_table.cpp page_copy.cpp
          prefix_index.cpp protocol.cpp
          disk/disk_file.cpp disk/disk_format.cpp disk/disk_medium.cpp disk/disk_tier.cpp
          disk/direct_read.cpp disk/gds_file.cpp disk/pool_file.cpp
          leader/leader.cpp leader/leader_state.cpp leader/loads.cpp leader/slow_tier.cpp
          leader/slow_tier_orders.cpp leader/stores.cpp leader/tier_health.cpp leader/upkeep.cpp
          leader/pooling.cpp leader/worker_groups.cpp
          memory/memory_store.cpp memory/memory_tier.cpp
          policy/eviction_policy.cpp policy/learned_policy.cpp policy/lru_policy.cpp
          policy/reuse_model.cpp
          pool/directory.cpp pool/directory_protocol.cpp pool/holder_map.cpp pool/link_table.cpp
          pool/pooled_session.cpp
          s3/s3_client.cpp s3/s3_format.cpp s3/s3_target.cpp s3/s3_tier.cpp
          storage/medium.cpp storage/storage_tier.cpp
  API kv_call.hpp kv_client_actor.hpp kv_keys.hpp kv_model.hpp kv_pools.hpp kv_tensors.hpp
      storage_settings.hpp
  USES towpath::transports
  PRIVATE sodium::sodium uring::uring pugixml::pugixml)
target_include_directories(towpath_kv SYSTEM PRIVATE ${ROBIN_MAP_INCLUDE_DIR})
