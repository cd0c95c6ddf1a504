# Builds ggml alone, and tests the plug-in inside it. `make test-ggml` runs this. It is a project of
# its own, so that ggml gets none of our compiler flags.
cmake_minimum_required(VERSION 3.20)
project(writehead-ggml-tests LANGUAGES C CXX)

# Unoptimised, ggml builds several times as fast, and the tests' graphs are small.
set(CMAKE_BUILD_TYPE None CACHE STRING "Build type" FORCE)
set(BUILD_SHARED_LIBS ON)
set(GGML_CCACHE OFF CACHE BOOL "")
add_subdirectory(${GGML_SOURCE} ggml)

find_package(OpenMP REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
enable_testing()
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
set(plugin ${WRITEHEAD_BUILD}/libggml-writehead.so)

add_executable(test_attention test_attention.c graphs.c ../filter.c)
target_link_libraries(test_attention PRIVATE ggml m PkgConfig::CMOCKA)
add_test(NAME attention COMMAND test_attention)
set_tests_properties(attention PROPERTIES ENVIRONMENT GGML_BACKEND_PATH=${plugin})

# ---- Loading ----

add_executable(program program.c graphs.c)
target_link_libraries(program PRIVATE ggml m)
add_library(module MODULE program.c graphs.c)
target_link_libraries(module PRIVATE ggml m)
add_executable(interpreter interpreter.c)
target_link_libraries(interpreter PRIVATE ${CMAKE_DL_LIBS})

# Usage: expect(NAME ENVIRONMENT PATTERN COMMAND...). The pattern must match all our messages.
function(expect name environment pattern)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}"
                       PASS_REGULAR_EXPRESSION "^${pattern}\ncomputed twice\n$")
endfunction()

set(in_use "writehead: version [0-9.]+ is computing flash attention, with [a-z0-9]+")
expect(backend_path GGML_BACKEND_PATH=${plugin} ${in_use} program load)
expect(preload LD_PRELOAD=${plugin} ${in_use} program)
expect(both "LD_PRELOAD=${plugin};GGML_BACKEND_PATH=${plugin}" ${in_use} program load)
expect(module_backend_path GGML_BACKEND_PATH=${plugin} ${in_use}
       interpreter $<TARGET_FILE:module> load)
expect(module_preload LD_PRELOAD=${plugin} ${in_use} interpreter $<TARGET_FILE:module>)
expect(bad_isa "LD_PRELOAD=${plugin};WRITEHEAD_ISA=none"
       "writehead: not in use: WRITEHEAD_ISA[^\n]*" program)

add_test(NAME preload_without_ggml COMMAND env LD_BIND_NOW=1 LD_PRELOAD=${plugin} true)
add_test(NAME exports COMMAND nm --dynamic --defined-only --format=just-symbols ${plugin})
set_tests_properties(exports PROPERTIES
                     PASS_REGULAR_EXPRESSION "^ggml_backend_init\nggml_backend_init_by_type\n$")

# ---- A host of another version ----

include(../../plugins/ggml/plugin.cmake)

# Builds the plug-in against headers with one change, and expects it to refuse our ggml.
function(expect_refusal name header old new cause)
  set(other ${PROJECT_BINARY_DIR}/${name})
  foreach(folder include src)
    file(GLOB headers ${GGML_SOURCE}/${folder}/*.h)
    list(REMOVE_ITEM headers ${GGML_SOURCE}/${header})
    file(COPY ${headers} DESTINATION ${other}/${folder})
  endforeach()
  file(READ ${GGML_SOURCE}/${header} text)
  string(REGEX REPLACE "${old}" "${new}" text "${text}")
  file(WRITE ${other}/${header} "${text}")
  add_ggml_plugin(${name} ${other} ${WRITEHEAD_BUILD}/libwritehead.a OpenMP::OpenMP_C m)

  set(message "writehead: not in use: [^\n]*${cause}[^\n]*make ggml GGML_SOURCE=[^\n]*")
  set(file ${PROJECT_BINARY_DIR}/lib${name}.so)
  expect(${name}.backend_path GGML_BACKEND_PATH=${file} ${message} program load)
  expect(${name}.preload LD_PRELOAD=${file} ${message} program)
endfunction()

set(impl src/ggml-backend-impl.h)
expect_refusal(other_api ${impl} "(define GGML_BACKEND_API_VERSION )" "\\110" "API is version")
expect_refusal(other_ops include/ggml.h "(GGML_OP_ADD,)" "\\1 GGML_OP_NEW," "other numbers")
expect_refusal(other_tensors include/ggml.h "(int32_t flags;)" "\\1 void *added;" "its tensors")
expect_refusal(other_backends ${impl} "(struct ggml_backend_i {)" "\\1 void *added;" "its back ends")
expect_refusal(other_devices ${impl} "(struct ggml_backend_device_i {)" "\\1 void *added;"
               "its back ends")
