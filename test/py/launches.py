"""What a CUDA plan's first program launches."""

from placedc.plan.program import Gemm, Run


def launches_of(plan):
    """Each kernel's record and usage."""
    code, steps = plan.manifest.cuda, plan.manifest.entries[0].programs[0].steps
    return [(code.kernels[step.kernel], code.usage[step.kernel]) for step in steps if isinstance(step, Run)]


def kernels_of(plan):
    return [kernel for kernel, _ in launches_of(plan)]


def kind_of(kernel):
    return "gemm" if isinstance(kernel, Gemm) else kernel.symbol.partition("_")[0]


def kinds_of(plan):
    return list(map(kind_of, kernels_of(plan)))
