configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)

add_library(QuantPeftEmulator MODULE
  emulator/Arithmetic.cpp
  emulator/Asynchronous.cpp
  emulator/Collectives.cpp
  emulator/Driver.cpp
  emulator/Machine.cpp
  emulator/Memory.cpp
  emulator/Ptx.cpp
  emulator/Types.cpp)
target_compile_options(QuantPeftEmulator PRIVATE -frounding-math)
set_target_properties(QuantPeftEmulator PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(quant-peft-capi-test CAPI/dialect.c)
target_link_libraries(quant-peft-capi-test PRIVATE QuantPeftCAPI $<TARGET_FILE:MLIRCAPIIR>)
