# Finds a CUDA toolkit that can compile the kernels, or else turns TOWPATH_CUDA off and says why in
# TOWPATH_NO_CUDA. Only its compiler and headers are used: the driver and the libraries are loaded at
# run time.

# No operations are fused unless the code asks, so that sums have the CPU's bits.
set(kernel_flags -std=c++20 -fatbin --fmad=false -Wno-deprecated-gpu-targets -Xfatbin=-compress-all
                 -I${PROJECT_BINARY_DIR}/include/core)
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND kernel_flags -ccbin=${CMAKE_CUDA_HOST_COMPILER})
endif()
if(TOWPATH_WERROR)
  list(APPEND kernel_flags --Werror=all-warnings)
endif()

# Sets `result` to the flags for machine code for each generation of GPU that nvcc knows, and for PTX
# for later ones. The first is Volta, since the kernels' arguments are `__grid_constant__`.
function(towpath_gpu_generations result)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known
                  ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  set(flags "")
  set(next 70)
  foreach(gpu IN LISTS known)
    if(gpu GREATER_EQUAL next)
      list(APPEND flags -gencode=arch=compute_${gpu},code=sm_${gpu})
      set(newest ${gpu})
      math(EXPR next "${gpu} / 10 * 10 + 10")
    endif()
  endforeach()
  set(${result} ${flags} -gencode=arch=compute_${newest},code=compute_${newest} PARENT_SCOPE)
endfunction()

# Compiles the kernels for one generation, and sets `complaint` to what nvcc said if that fails.
function(towpath_try_kernels generation complaint)
  set(command ${CUDAToolkit_NVCC_EXECUTABLE} ${kernel_flags} ${generation})
  set(${complaint} "" PARENT_SCOPE)
  if("${TOWPATH_WORKING_NVCC}" STREQUAL "${CUDAToolkit_VERSION};${command}")
    return()
  endif()
  towpath_link_folder(${PROJECT_SOURCE_DIR}/core core)
  execute_process(COMMAND ${command} -o /dev/null ${PROJECT_SOURCE_DIR}/core/gpu/cuda/kernels.cu
                  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    set(${complaint} "${said}(status ${failed})" PARENT_SCOPE)
  else()
    set(TOWPATH_WORKING_NVCC "${CUDAToolkit_VERSION};${command}" CACHE INTERNAL "")
  endif()
endfunction()

if(TOWPATH_CUDA)
  find_package(CUDAToolkit QUIET)
endif()
set(TOWPATH_NO_CUDA "")
set(complaint "")
if(NOT TOWPATH_CUDA OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(TOWPATH_NO_CUDA "nvcc was not found, or TOWPATH_CUDA was off")
elseif(NOT CUDAToolkit_FOUND OR CUDAToolkit_VERSION VERSION_LESS 12)
  set(TOWPATH_NO_CUDA "the toolkit was incomplete, or older than CUDA 12")
  set(complaint "Its compiler is ${CUDAToolkit_NVCC_EXECUTABLE}.")
else()
  towpath_gpu_generations(generations)
  list(GET generations 0 oldest)
  towpath_try_kernels(${oldest} complaint)
  if(complaint)
    set(TOWPATH_NO_CUDA "nvcc ${CUDAToolkit_VERSION} could not compile the kernels")
  endif()
endif()

if(NOT TOWPATH_NO_CUDA)
  set(TOWPATH_CUDA_HEADERS ${CUDAToolkit_INCLUDE_DIRS})
  # The scripts put there the headers of the libraries that a toolkit comes without.
  if(TOWPATH_PORTABLE)
    list(APPEND TOWPATH_CUDA_HEADERS ${TOWPATH_TOOLCHAIN}/nccl/include
                ${TOWPATH_TOOLCHAIN}/cublas/targets/x86_64-linux/include)
  else()
    file(GLOB cufile CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/build/cufile/targets/*/include)
    list(APPEND TOWPATH_CUDA_HEADERS ${cufile})
  endif()
elseif(TOWPATH_PORTABLE OR (complaint AND TOWPATH_WERROR))
  message(FATAL_ERROR "The GPU backends cannot be built: ${TOWPATH_NO_CUDA}.\n${complaint}")
elseif(complaint)
  message(WARNING "Building without the GPU backends: ${TOWPATH_NO_CUDA}.\n${complaint}")
else()
  message(STATUS "Building without the GPU backends: ${TOWPATH_NO_CUDA}")
endif()
if(TOWPATH_NO_CUDA)
  set(TOWPATH_CUDA OFF)
endif()

# Compiles `source` for every generation of GPU, into the file `image`. A kernel with a stack frame
# is an error where warnings are.
function(towpath_compile_kernels source image)
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernels.cmake)
  add_custom_command(OUTPUT ${image}
    COMMAND ${CMAKE_COMMAND} -DIMAGE=${image} -DSTRICT=${TOWPATH_WERROR} -P ${script} --
            ${CUDAToolkit_NVCC_EXECUTABLE} ${kernel_flags} ${generations}
            -MD -MT ${image} -MF ${image}.d ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source} ${script} DEPFILE ${image}.d VERBATIM)
endfunction()
