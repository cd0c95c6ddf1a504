pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
add_library(filter OBJECT filter.c)
target_link_libraries(filter PUBLIC PkgConfig::CMOCKA)

# Each test_*.c is a program. The other C files of its folder are linked into it.
function(add_test_folder folder)
  cmake_parse_arguments(arg "" "" "LINK;ISAS" ${ARGN})
  file(GLOB tests CONFIGURE_DEPENDS ${folder}/test_*.c)
  file(GLOB support CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER support EXCLUDE REGEX "/test_[^/]*$")
  add_library(${folder}_support OBJECT ${support})
  target_link_libraries(${folder}_support PRIVATE ${arg_LINK} PkgConfig::CMOCKA)
  foreach(source ${tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${folder}_support filter ${arg_LINK})
    if(NOT arg_ISAS)
      add_test(NAME ${name} COMMAND ${name})
    endif()
    foreach(isa ${arg_ISAS})
      add_test(NAME ${name}.${isa} COMMAND ${name})
      set_tests_properties(${name}.${isa} PROPERTIES ENVIRONMENT WRITEHEAD_ISA=${isa}
                           SKIP_RETURN_CODE 77)
    endforeach()
  endforeach()
endfunction()

add_test_folder(core LINK core ISAS ${isas})
# Instrumented, the oracles would take half of the tests' time.
set_source_files_properties(core/support.c core/reference.c core/layer_reference.c
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_link_options(test_cache_property PRIVATE
                    LINKER:--wrap=calloc,--wrap=aligned_alloc,--wrap=wh_hash)
# The model switches stacks in a way that ThreadSanitizer cannot follow, and clang lacks on Arm.
if(NOT CMAKE_CROSSCOMPILING AND NOT WRITEHEAD_SANITIZE MATCHES thread
   AND (CMAKE_C_COMPILER_ID STREQUAL GNU OR avx2 IN_LIST isas))
  add_subdirectory(cuda)
endif()
if(WRITEHEAD_ENGINE)
  add_test_folder(engine LINK engine core)
  target_link_options(engine_support INTERFACE
                      LINKER:--wrap=wh_costs_end_pass,--wrap=wh_costs_record)
  target_link_options(test_engine_property PRIVATE LINKER:--wrap=calloc)
  if(WRITEHEAD_SANITIZE MATCHES address)
    add_subdirectory(fuzz)
  else()
    add_subdirectory(fuzz EXCLUDE_FROM_ALL)
  endif()
  add_executable(batch ${PROJECT_SOURCE_DIR}/examples/batch.c)
  target_link_libraries(batch PRIVATE writehead-engine)
endif()

foreach(example decode thread_pool)
  add_executable(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.c)
  target_link_libraries(${example} PRIVATE writehead Threads::Threads)
  add_test(NAME example_${example} COMMAND ${example})
endforeach()

add_executable(race race.c)
target_link_libraries(race PRIVATE core)
if(WRITEHEAD_SANITIZE MATCHES thread)
  add_test(NAME planted_race COMMAND race)
  set_tests_properties(planted_race PROPERTIES PASS_REGULAR_EXPRESSION "data race.*race\\.c")
endif()
