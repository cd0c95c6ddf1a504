# A project of its own, on an installed writehead:
#   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(examples LANGUAGES C)

find_package(writehead 0.3 REQUIRED)
add_executable(decode decode.c)
target_link_libraries(decode PRIVATE writehead::writehead)

add_executable(thread_pool thread_pool.c)
target_link_libraries(thread_pool PRIVATE writehead::writehead-static)

if(TARGET writehead::writehead-engine)
  add_executable(batch batch.c)
  target_link_libraries(batch PRIVATE writehead::writehead-engine)
endif()
