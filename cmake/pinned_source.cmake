include_guard()

set(TOWPATH_SOURCES "${CMAKE_BINARY_DIR}/sources" CACHE PATH
    "Where the archives of pinned sources are kept, or have been put for a build with no network")

# Asks the machine's own Debian mirrors for the upstream archive of a source package. Apt gets a
# configuration of its own for this, so it needs no root and changes nothing.
function(towpath_source_from_apt package suite)
  find_program(APT_GET_PROGRAM apt-get)
  if(NOT APT_GET_PROGRAM)
    return()
  endif()
  execute_process(COMMAND ${APT_GET_PROGRAM} indextargets --no-release-info --format "$(REPO_URI)"
                  OUTPUT_VARIABLE mirrors ERROR_QUIET)
  string(REGEX MATCHALL "[^\n]+/debian/\n" mirrors "${mirrors}")
  if(NOT mirrors)
    return()
  endif()
  list(GET mirrors 0 mirror)
  string(STRIP "${mirror}" mirror)
  set(state "${TOWPATH_SOURCES}/apt-${suite}")
  file(MAKE_DIRECTORY "${state}/lists/partial")
  # The caller checks the archive's hash, so this machine needs no key for that suite.
  file(WRITE "${state}/sources.list" "deb-src [trusted=yes] ${mirror} ${suite} main\n")
  set(apt ${APT_GET_PROGRAM} -qq "-oDir::Etc::SourceList=${state}/sources.list"
          -oDir::Etc::SourceParts=/dev/null "-oDir::State::Lists=${state}/lists"
          "-oDir::Cache=${state}")
  execute_process(COMMAND ${apt} update OUTPUT_QUIET ERROR_QUIET)
  execute_process(COMMAND ${apt} source --download-only --tar-only ${package}
                  WORKING_DIRECTORY "${TOWPATH_SOURCES}" OUTPUT_QUIET ERROR_QUIET)
endfunction()

# Sets `result` to the path of a source archive, after checking its hash. The archive is taken from
# TOWPATH_SOURCES, or else from Debian, or else from URL.
#   FILE    its name in Debian, which starts with the source package's
#   SUITE   the Debian release that has it
#   SHA256  its hash
#   URL     where its makers publish the same bytes; optional
function(towpath_pinned_source result)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FILE;SUITE;SHA256;URL" "")
  set(archive "${TOWPATH_SOURCES}/${arg_FILE}")
  set(tried "Debian ${arg_SUITE}'s source packages")
  if(NOT EXISTS "${archive}")
    string(REGEX MATCH "^[^_]+" package "${arg_FILE}")
    towpath_source_from_apt(${package} ${arg_SUITE})
  endif()
  if(NOT EXISTS "${archive}" AND arg_URL)
    file(DOWNLOAD "${arg_URL}" "${archive}.part" STATUS outcome TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(POP_FRONT outcome code)
    string(APPEND tried ", nor from ${arg_URL} (${outcome})")
    if(code EQUAL 0)
      file(RENAME "${archive}.part" "${archive}")
    endif()
  endif()
  if(NOT EXISTS "${archive}")
    message(FATAL_ERROR "${arg_FILE} cannot be had from ${tried}. Put it in a folder, and name "
                        "that with -DTOWPATH_SOURCES=FOLDER.")
  endif()
  file(SHA256 "${archive}" found)
  if(NOT found STREQUAL arg_SHA256)
    message(FATAL_ERROR "${archive} has the SHA-256 ${found}, and not ${arg_SHA256}. Delete it to "
                        "fetch it again.")
  endif()
  set(${result} "${archive}" PARENT_SCOPE)
endfunction()
