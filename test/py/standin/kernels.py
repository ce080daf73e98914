"""Builds a `gpu.module` for the host, from the same LLVM IR as its cubin, with every access checked."""

import ctypes
import functools
import re
import tempfile
from pathlib import Path

from placedc.codegen.toolchain import llvm_tool, run_tool
from standin.warp_groups import with_warp_groups_on_host

WEIGHT, CONSTANT, RESULT, SHARED = range(4)
MAX_SHARED_BYTES = 48 * 1024

_SIZES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}
_TYPE = r"<\d+ x \w+>|\w+"
_CALLS = {
    "llvm.nvvm.read.ptx.sreg.tid.x": "standin_thread",
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "standin_block",
    "llvm.nvvm.read.ptx.sreg.nctaid.x": "standin_grid",
    "llvm.nvvm.barrier.cta.sync.aligned.all": "standin_barrier",
    "llvm.nvvm.bar.warp.sync": "standin_warp_barrier",
    "llvm.nvvm.shfl.sync.bfly.i32": "standin_shuffle",
    "llvm.nvvm.cp.async.cg.shared.global.16": "standin_copy_whole",
    "llvm.nvvm.cp.async.cg.shared.global.16.s": "standin_copy",
    "llvm.nvvm.cp.async.ca.shared.global.4": "standin_copy_word",
    "llvm.nvvm.ex2.approx.ftz.f32": "exp2f",
    "llvm.nvvm.cp.async.commit.group": "standin_commit",
    "llvm.nvvm.cp.async.wait.group": "standin_wait",
}
# In the order of their numbers in threads.c, from 1.
_COLLECTIVES = (
    "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3",
    "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3",
    "llvm.nvvm.mma.m16n8k16.row.col.bf16",
    "llvm.nvvm.mma.m16n8k16.row.col.f32.f32",
)
_PRELUDE = """
declare void @standin_access(ptr, i64, i64, i32)
declare void @standin_wait_for_previous()
declare ptr @standin_given()
declare ptr @standin_collective(i32)
define bfloat @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %bias = add i32 %odd, 32767
  %sum = add i32 %bits, %bias
  %nearest = lshr i32 %sum, 16
  %nan = fcmp uno float %x, %x
  %chosen = select i1 %nan, i32 32767, i32 %nearest
  %short = trunc i32 %chosen to i16
  %result = bitcast i16 %short to bfloat
  ret bfloat %result
}
"""


class Region(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("kind", ctypes.c_int64),
        ("stamps", ctypes.c_void_p),
    )


class Kernel:
    def __init__(self, library, text, name, architecture):
        self._architecture = architecture
        parameters, group = re.search(rf"define ptx_kernel void @{name}\((.*)\) #(\d+)", text).groups()
        self.name, self._entry = name, library[f"{name}.entry"]
        self.sizes = [int((re.search(r"dereferenceable\w*\((\d+)\)", x) or [0, 0])[1]) for x in parameters.split(", ")]
        self._kinds = [
            WEIGHT if "noalias" in x else CONSTANT if "readonly" in x else RESULT for x in parameters.split(", ")
        ]
        self.max_threads = int(re.search(rf'attributes #{group} = .*"nvvm.maxntid"="(\d+)', text)[1])
        self._shared = [
            Region(ctypes.addressof(ctypes.c_char.in_dll(library, symbol)), int(count) * _SIZES[element], SHARED)
            for symbol, count, element in re.findall(rf"^@(__wg_{name}_\d+) = .* \[(\d+) x (\w+)\]", text, re.M)
        ]
        self.static_bytes = sum(region.size for region in self._shared)
        assert self.static_bytes <= MAX_SHARED_BYTES

    def run(self, blocks, threads, shared, addresses):
        """Gives the first fault, if there is one."""
        ctypes.c_int32.in_dll(_threads(), "standin_architecture").value = self._architecture
        dynamic = Region(ctypes.addressof(ctypes.c_char.in_dll(_threads(), "dynamic_shared")), shared, SHARED)
        regions = [*map(Region, addresses, self.sizes, self._kinds), *self._shared, dynamic]
        arguments, table = (ctypes.c_void_p * len(addresses))(*addresses), (Region * len(regions))(*regions)
        return _threads().standin_launch(self._entry, arguments, table, len(regions), blocks, threads).decode()


@functools.cache
def load_module(text, architecture):
    """The kernels by name."""
    names = re.findall(r"define ptx_kernel void @(\w+)\(", text)
    _threads()
    # The instructions for bf16 flush small numbers to zero.
    flags = ["-O0", "-mcpu=native", "-mattr=-avx512bf16,-avxneconvert", "-relocation-model=pic", "-filetype=obj"]
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernels.o")
        run_tool([llvm_tool("llc"), *flags, "-o", str(code)], _for_host(text).encode())
        library = _link(code, ctypes.RTLD_LOCAL)
    return {name: Kernel(library, text, name, architecture) for name in names}


@functools.cache
def _threads():
    # Python's lock stays held, since the C side has one set of threads.
    library = _link(Path(__file__).with_name("threads.c"), ctypes.RTLD_GLOBAL, "-O2", "-fcf-protection=none")
    library.standin_launch.restype = ctypes.c_char_p
    return library


def _link(source, mode, *flags):
    with tempfile.TemporaryDirectory() as folder:
        run_tool(["cc", "-shared", "-fPIC", *flags, str(source), "-lm", "-o", f"{folder}/library.so"])
        return ctypes.PyDLL(f"{folder}/library.so", mode)


def _for_host(text):
    if "griddepcontrol" not in text:  # a plan of format 1 or 2, whose launches never overlap
        text = re.sub(r"define ptx_kernel .*\n", r"\g<0>  call void @standin_wait_for_previous()\n", text)
    text = re.sub(r"call void asm .*griddepcontrol.wait.*", "call void @standin_wait_for_previous()", text)
    text = re.sub(r"call void asm .*(griddepcontrol.launch_dependents|// member).*", "", text)
    text = re.sub(r"internal addrspace\(3\) global (.*) undef", r"global \1 zeroinitializer", text)
    text = re.sub(r" addrspace\([13]\)", "", text).replace("addrspacecast", "bitcast").replace("@__nv_", "@")
    text = re.sub(
        rf"^  %\w+ = load ({_TYPE}), ptr (.*), align (\d+)$", functools.partial(_checked, 0), text, flags=re.M
    )
    text = re.sub(rf"^  store ({_TYPE}) .*?, ptr (.*), align (\d+)$", functools.partial(_checked, 1), text, flags=re.M)
    assert len(re.findall(r" = load |^  store ", text, re.M)) == text.count("@standin_access")
    text = re.sub(r"^declare (.*) @(llvm\.nvvm\.[\w.]+)\((.*)\).*$", _declared, text, flags=re.M)
    text = re.sub(r"@(llvm\.nvvm\.[\w.]+)", lambda call: "@" + _CALLS.get(call[1], f"host.{call[1]}"), text)
    text = re.sub(r"define ptx_kernel void @(\w+)\((.*)\) #\d+ \{", _with_entry, text)
    return with_warp_groups_on_host(text) + _PRELUDE


def _checked(is_write, access):
    *lanes, element = access[1].strip("<>").split(" x ")
    size = _SIZES[element] * int(lanes[0] if lanes else 1)
    return f"  call void @standin_access(ptr {access[2]}, i64 {size}, i64 {access[3]}, i32 {is_write})\n{access[0]}"


def _declared(declaration):
    """Without its attributes, which would let the calls of different threads be merged."""
    result, name, parameters = declaration.groups()
    types = re.findall(r"(?:^|, )(<\d+ x \w+>|\w+)", parameters)
    if name in _CALLS:
        return f"declare {result.split()[-1]} @{name}({', '.join(types)})"
    lines = [f"define {result} @{name}({', '.join(f'{x} %a{n}' for n, x in enumerate(types))}) noinline {{"]
    lines.append("%given = call ptr @standin_given()")
    for n, type_ in enumerate(types):
        lines += [f"%p{n} = getelementptr i32, ptr %given, i32 {n}", f"store {type_} %a{n}, ptr %p{n}, align 4"]
    lines.append(f"%taken = call ptr @standin_collective(i32 {_COLLECTIVES.index(name) + 1})")
    return "\n".join([*lines, f"%result = load {result}, ptr %taken, align 4", f"ret {result} %result", "}"])


def _with_entry(header):
    """The kernel takes its arguments as one array, and loses the promises that only hold for one thread at a time."""
    name, count = header[1], len(header[2].split(", "))
    lines = [f"define void @{name}.entry(ptr %table) {{"]
    for n in range(count):
        lines += [f"%p{n} = getelementptr ptr, ptr %table, i32 {n}", f"%a{n} = load ptr, ptr %p{n}"]
    lines += [f"call void @{name}({', '.join(f'ptr %a{n}' for n in range(count))})", "ret void", "}"]
    return "\n".join([*lines, f"define internal void @{name}({', '.join(f'ptr %{n}' for n in range(count))}) {{"])
