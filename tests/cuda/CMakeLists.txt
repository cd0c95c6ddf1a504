# libwritehead-cuda's own sources, built for the CPU against a model of a GPU.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/kernels/*.cu)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.c model/*.c)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
if(WRITEHEAD_SANITIZE) # inlined and instrumented, the attend kernels would take minutes to compile
  set_property(SOURCE ${kernels} APPEND PROPERTY COMPILE_OPTIONS -fno-inline)
endif()
add_library(gpu_model OBJECT ${kernels} ${sources})
target_include_directories(gpu_model BEFORE PUBLIC model)
target_compile_options(gpu_model PRIVATE -fno-strict-aliasing)

# For the Python tests.
add_library(writehead-cuda-model MODULE)
target_link_libraries(writehead-cuda-model PRIVATE gpu_model writehead)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source} gpu_support.c)
  target_include_directories(${name} PRIVATE ../core)
  target_link_libraries(${name} PRIVATE gpu_model core_support filter core)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
