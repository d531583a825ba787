# cmake -DIMAGE=FILE -DSTRICT=ON|OFF -P compile_kernels.cmake -- NVCC ARGUMENT...
#
# Runs nvcc, and reads what `ptxas -v` says of each kernel on each generation of GPU. A stack frame
# means that values which were meant for registers are in memory.

set(command "")
set(in_command FALSE)
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    list(APPEND command "${CMAKE_ARGV${index}}")
  elseif("${CMAKE_ARGV${index}}" STREQUAL "--")
    set(in_command TRUE)
  endif()
endforeach()

execute_process(COMMAND ${command} -Xptxas=-v -o ${IMAGE}
                RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
if(failed)
  message(FATAL_ERROR "nvcc failed (${failed}):\n${said}")
endif()

set(faults "")
set(checked "")
string(REGEX MATCHALL "for 'sm_[0-9]+'|properties for [^\n]+|[0-9]+ bytes stack frame" facts "${said}")
foreach(fact IN LISTS facts)
  if(fact MATCHES "^for '(.+)'")
    set(gpu ${CMAKE_MATCH_1})
  elseif(fact MATCHES "^properties for (.+)")
    set(kernel ${CMAKE_MATCH_1})
  else()
    list(APPEND checked ${gpu})
    if(fact MATCHES "^([1-9][0-9]*) ")
      string(APPEND faults " ${kernel} has a stack frame of ${CMAKE_MATCH_1} bytes on ${gpu}\n")
    endif()
  endif()
endforeach()

# A report in other words must not pass for a clean one.
string(REGEX MATCHALL "code=sm_[0-9]+" compiled "${command}")
list(TRANSFORM compiled REPLACE "code=" "")
foreach(gpu IN LISTS compiled)
  list(FIND checked ${gpu} found)
  if(found EQUAL -1)
    string(APPEND faults " ptxas reported no stack frames for ${gpu}\n")
  endif()
endforeach()

if(faults AND STRICT)
  file(REMOVE ${IMAGE})
  message(FATAL_ERROR "${faults}")
elseif(faults)
  message(WARNING "${faults}")
endif()
