# ruff: noqa: F821 (lit provides `config`)
import os
import sysconfig
from pathlib import Path

import lit.formats

from placedc.codegen.toolchain import llvm_tool

config.name = "placedc"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parents[2] / "build" / "lit")
tools = [sysconfig.get_path("scripts"), str(Path(llvm_tool("FileCheck")).parent)]
config.environment["PATH"] = os.pathsep.join([*tools, config.environment["PATH"]])
