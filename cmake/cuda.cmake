# libwritehead-cuda. The CUDA runtime is linked statically, so it needs only the driver to run.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_ARCHITECTURES STREQUAL native)
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
# Hopper's own instructions need the target 90a, whose code runs on no other GPU.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" 90a-real)
find_package(CUDAToolkit 12.1 REQUIRED) # the first with arguments of more than 4 KiB
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

file(GLOB cuda_kernels CONFIGURE_DEPENDS src/cuda/kernels/*.cu)
add_objects(cuda cuda)
target_sources(cuda PRIVATE ${cuda_kernels})
target_link_libraries(cuda PUBLIC CUDA::cudart_static)
# -fmad=false is for identical bits, like -ffp-contract=off.
set(cuda_flags -fmad=false --threads=0 -Xptxas=--warn-on-spills
               $<$<BOOL:${WRITEHEAD_WERROR}>:-Werror=all-warnings>)
target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
if(SKBUILD)
  add_library(writehead-cuda SHARED)
  target_link_libraries(writehead-cuda PRIVATE cuda)
  set_target_properties(writehead-cuda PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS writehead-cuda LIBRARY DESTINATION writehead)
else()
  add_public_library(writehead-cuda cuda)
  install(FILES include/writehead/cuda.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/writehead)
endif()
target_link_libraries(writehead-cuda PUBLIC writehead)
# Another runtime in the process, such as PyTorch's, must not be mixed with this one.
target_link_options(writehead-cuda PRIVATE LINKER:--exclude-libs,ALL)
