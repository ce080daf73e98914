"""Hopper's `wgmma` instructions for the host. They are inline assembly in the LLVM IR."""

import re

_CALL = re.compile(r'call (void|\{[^}]*\}) asm sideeffect "// on sm_90a: ([^"]*)", "[^"]*"\(')
_PRODUCT = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2 .*, 1, 1, 1, ([01]), ([01]);")
_ORDERING = ("wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;")
_DECLARATIONS = """
declare i32 @standin_has_warp_groups()
declare void @standin_group_product(ptr, i32, i64, i64, i32, i32, i32)
declare void @standin_publish()
"""


def with_warp_groups_on_host(text):
    text = re.sub(r'asm "mov\.b32 \$0, 0; // on sm_90a: mov\.b32 \$0, 1;", "=r"', "@standin_has_warp_groups", text)
    numbers = {call: number for number, call in enumerate(dict.fromkeys(_CALL.findall(text)))}
    text = _CALL.sub(lambda call: f"call {call[1]} @warp_group.{numbers[call.groups()]}(", text)
    return text + _DECLARATIONS + "".join(_definition(number, *call) for call, number in numbers.items())


def _definition(number, result, instruction):
    count = result.count("float")
    parameters, lines = [f"float %s{n}" for n in range(count)], [f"%sums = alloca [{count} x float]"]
    for n in range(count):
        lines += [f"%p{n} = getelementptr float, ptr %sums, i32 {n}", f"store float %s{n}, ptr %p{n}"]
    if product := _PRODUCT.fullmatch(instruction):
        assert int(product[1]) == 2 * count
        parameters += ["i64 %a", "i64 %b"]
        form = f"i32 {int(product[2] == 'f16')}, i32 {product[3]}, i32 {product[4]}"
        lines.append(f"call void @standin_group_product(ptr %sums, i32 {count}, i64 %a, i64 %b, {form})")
    elif instruction == "fence.proxy.async.shared::cta;":
        lines.append("call void @standin_publish()")
    else:  # a product is done at once, and kernels wait for all of theirs before each barrier
        assert instruction in _ORDERING
    lines += [f"%new = load {result}, ptr %sums", f"ret {result} %new"] if count else ["ret void"]
    return "\n".join([f"define internal {result} @warp_group.{number}({', '.join(parameters)}) {{", *lines, "}\n"])
