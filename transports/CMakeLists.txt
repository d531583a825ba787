towpath_add_layer(transports
  SOURCES arena.cpp io_actor.cpp shared_file.cpp transport.cpp
          shm/frame_pipe.cpp shm/handshake.cpp shm/link.cpp shm/lobby.cpp shm/shm_transport.cpp
          shm/unix_socket.cpp
  USES towpath::actors)
