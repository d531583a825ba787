towpath_add_layer(kv
  SOURCES block_geometry.cpp client_actor.cpp client_session.cpp eviction_policy.cpp
          key_table.cpp kv_keys.cpp kv_model.cpp kv_tensors.cpp leader.cpp leader_state.cpp
          lru_policy.cpp namespace_table.cpp prefix_index.cpp protocol.cpp
          memory/memory_store.cpp memory/memory_tier.cpp
  API kv_call.hpp kv_client_actor.hpp kv_keys.hpp kv_model.hpp kv_tensors.hpp
  USES towpath::transports
  PRIVATE sodium::sodium)
