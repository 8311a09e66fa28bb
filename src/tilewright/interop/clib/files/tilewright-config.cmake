# find_package(tilewright) defines the target tilewright::tilewright.
if(NOT TARGET tilewright::tilewright)
  # The real path, as this file may have been found through a link such as /lib -> /usr/lib.
  get_filename_component(_tilewright_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_tilewright_prefix "${_tilewright_prefix}/../../.." ABSOLUTE)
  add_library(tilewright::tilewright SHARED IMPORTED)
  set_target_properties(tilewright::tilewright PROPERTIES
    IMPORTED_LOCATION "${_tilewright_prefix}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_tilewright_prefix}/include")
  unset(_tilewright_prefix)
endif()
