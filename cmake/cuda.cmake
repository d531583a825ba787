# Finds the CUDA toolkit, if there is one. Only its compiler and headers are used: the driver and the
# libraries are loaded at run time.
if(TOWPATH_CUDA)
  find_package(CUDAToolkit 12.0 QUIET)
endif()
if(NOT TOWPATH_CUDA OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(TOWPATH_CUDA OFF)
  message(STATUS "Building without CUDA")
endif()

# Compiles `source` for every generation of GPU, into the file `image`.
function(towpath_compile_kernels source image)
  # No operations are fused unless the code asks, so that sums have the CPU's bits.
  set(flags -std=c++20 -fatbin -arch=all-major --fmad=false -Wno-deprecated-gpu-targets
            -Xfatbin=-compress-all)
  if(TOWPATH_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  add_custom_command(OUTPUT ${image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${flags} -I${PROJECT_BINARY_DIR}/include/core
            -MD -MT ${image} -MF ${image}.d -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source} DEPFILE ${image}.d VERBATIM)
endfunction()
