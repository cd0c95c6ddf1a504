# Usage: add_ggml_plugin(NAME GGML_FOLDER LIBRARY...). It needs ggml's headers, and none of its
# libraries. LIBRARY is libwritehead.a and what that needs.
function(add_ggml_plugin name ggml)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(${name} MODULE ${sources})
  target_include_directories(${name} PRIVATE ${folder}/../../include ${folder}/../../src)
  target_include_directories(${name} SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  target_link_libraries(${name} PRIVATE ${ARGN} ${CMAKE_DL_LIBS})
  # ggml's CPU device keeps pointers into the plug-in, so it must never be unloaded.
  target_link_options(${name} PRIVATE
                      LINKER:--version-script=${folder}/exports.map,-z,nodelete,-z,defs)

  # Another release, unpacked in the same place, may have older dates, and must still rebuild it.
  file(GLOB headers ${ggml}/include/*.h ${ggml}/src/*.h)
  foreach(header ${headers})
    file(MD5 ${header} hash)
    string(MD5 all_hashes "${all_hashes}${hash}")
  endforeach()
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE WH_GGML_HEADERS=${all_hashes})
endfunction()
