cmake_minimum_required(VERSION 3.24)
project(placedc LANGUAGES C CXX)
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Any LLVM 22 with Python bindings will do. By default it is the one in the build environment's wheels.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import mlir; print(list(mlir.__path__)[0])"
  OUTPUT_VARIABLE BINDINGS OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(PLACEDC_LLVM_PREFIXES "${BINDINGS};${BINDINGS}/../llvm" CACHE STRING "Install prefixes of MLIR and LLVM 22")
set(IN_PREFIXES PATHS ${PLACEDC_LLVM_PREFIXES} NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_program(TBLGEN mlir-tblgen PATH_SUFFIXES bin ${IN_PREFIXES})
find_path(MLIR_INCLUDE mlir/IR/OpBase.td PATH_SUFFIXES include ${IN_PREFIXES})
find_path(LLVM_INCLUDE llvm/ADT/TypeSwitch.h PATH_SUFFIXES include ${IN_PREFIXES})
find_library(LLVM_LIBRARY LLVM PATH_SUFFIXES lib ${IN_PREFIXES})

file(GLOB ODS_FILES ${PROJECT_SOURCE_DIR}/dialects/placed/*.td)
function(tablegen output)
  add_custom_command(OUTPUT ${output} DEPENDS ${ODS_FILES}
    COMMAND ${TBLGEN} -I${MLIR_INCLUDE} -I${LLVM_INCLUDE} -I${PROJECT_SOURCE_DIR}/dialects ${ARGN}
            ${PROJECT_SOURCE_DIR}/dialects/placed/Placed.td -o ${output})
  set(GENERATED ${GENERATED} ${CMAKE_BINARY_DIR}/${output} PARENT_SCOPE)
endfunction()
tablegen(Dialect.h.inc -gen-dialect-decls)
tablegen(Dialect.cpp.inc -gen-dialect-defs)
tablegen(Attrs.h.inc -gen-attrdef-decls -attrdefs-dialect=placed)
tablegen(Attrs.cpp.inc -gen-attrdef-defs -attrdefs-dialect=placed)
tablegen(Ops.h.inc -gen-op-decls)
tablegen(Ops.cpp.inc -gen-op-defs)
tablegen(placed.py -gen-python-op-bindings -bind-dialect=placed)

add_library(PlacedDialect SHARED
  lib/Dialect/Attributes.cpp lib/Dialect/Dialect.cpp lib/Dialect/Hooks.cpp lib/Dialect/Ops.cpp ${GENERATED})
target_include_directories(PlacedDialect SYSTEM PRIVATE ${MLIR_INCLUDE} ${LLVM_INCLUDE} ${CMAKE_BINARY_DIR})
# Match how the release was built: no RTTI, no exceptions, assertions on.
target_compile_options(PlacedDialect PRIVATE -fno-rtti -fno-exceptions -UNDEBUG -O1)
# Link the library that the bindings themselves load, so that the process holds one MLIR.
target_link_directories(PlacedDialect PRIVATE ${BINDINGS}/_mlir_libs)
get_filename_component(LLVM_LIBRARY_FOLDER ${LLVM_LIBRARY} DIRECTORY)
target_link_directories(PlacedDialect PRIVATE ${LLVM_LIBRARY_FOLDER})
target_link_libraries(PlacedDialect PRIVATE MLIRPythonCAPI LLVM)
install(TARGETS PlacedDialect DESTINATION placedc/ir/dialect)
install(FILES ${CMAKE_BINARY_DIR}/placed.py DESTINATION placedc/ir/dialect)

# Runs every CPU plan. It needs neither MLIR nor Python, so the runtime can be installed alone.
find_package(Threads REQUIRED)
add_library(PlacedRuntime SHARED lib/Runtime/cpuid.c lib/Runtime/executor.c)
target_compile_options(PlacedRuntime PRIVATE -O2 -Wall -Wextra -fno-semantic-interposition)
target_link_libraries(PlacedRuntime PRIVATE Threads::Threads)
install(TARGETS PlacedRuntime DESTINATION placedc)
