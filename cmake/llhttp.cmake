# llhttp::llhttp, the server's HTTP parser. Debian 12 and Ubuntu 24.04 package only its C source.
if(EXISTS /usr/share/llhttp/llhttp.c)
  file(GLOB llhttp_sources /usr/share/llhttp/*.c)
  add_library(llhttp STATIC ${llhttp_sources})
  target_include_directories(llhttp SYSTEM PUBLIC /usr/share/include/llhttp)
  # Before version 9 it is lax unless told otherwise.
  target_compile_definitions(llhttp PUBLIC LLHTTP_STRICT_MODE=1)
  target_compile_options(llhttp PRIVATE -w)
  add_library(llhttp::llhttp ALIAS llhttp)
else()
  pkg_check_modules(LLHTTP REQUIRED IMPORTED_TARGET libllhttp>=9)
  add_library(llhttp::llhttp ALIAS PkgConfig::LLHTTP)
endif()
