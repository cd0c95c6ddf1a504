# Compiles src/kernels/isa/ once for each instruction set of src/base/cpu.h. Nothing else gets
# these flags, so the library loads on any CPU of the architecture.
set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512 avx512vnni avx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND isas neon neondot neonbf16)
endif()
set(flags_avx2 -mavx2 -mfma -mf16c -mbmi2)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
set(flags_avx512vnni ${flags_avx512} -mavx512vnni)
set(flags_avx512bf16 ${flags_avx512vnni} -mavx512bf16)
# gcc's early scheduler hoists the micro-kernel's loads until its sums spill.
set(flags_neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
set(flags_neondot ${flags_neon} -march=armv8.2-a+dotprod)
set(flags_neonbf16 ${flags_neon} -march=armv8.2-a+dotprod+bf16)

# Vectorised copies of struct fields cannot be forwarded from the stores that wrote them, and each
# such stall drains the prefetches in flight.
foreach(isa ${isas})
  add_objects(kernels_${isa} kernels/isa)
  target_compile_definitions(kernels_${isa} PRIVATE WH_ISA=${isa} WH_ISA_${isa})
  target_compile_options(kernels_${isa} PRIVATE ${flags_${isa}} -fno-tree-slp-vectorize)
  target_sources(core INTERFACE $<TARGET_OBJECTS:kernels_${isa}>)
  add_dependencies(core kernels_${isa})
endforeach()
