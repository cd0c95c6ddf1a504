# libggml-writehead.so, the plug-in for llama.cpp.
include(plugins/ggml/plugin.cmake)

if(EXISTS ${WRITEHEAD_GGML_SOURCE}/src/ggml-backend-impl.h)
  add_ggml_plugin(ggml-writehead ${WRITEHEAD_GGML_SOURCE} writehead-static)
elseif(EXISTS ${WRITEHEAD_GGML_SOURCE}/ggml/src/ggml-backend-impl.h)
  add_ggml_plugin(ggml-writehead ${WRITEHEAD_GGML_SOURCE}/ggml writehead-static)
else()
  # Only this target fails, since the cache may name a folder that has gone.
  set(cause "${WRITEHEAD_GGML_SOURCE} is not the source of llama.cpp or its ggml folder: \
it has no src/ggml-backend-impl.h")
  add_custom_target(ggml-writehead COMMAND ${CMAKE_COMMAND} -E echo ${cause}
                    COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
endif()
