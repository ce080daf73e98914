"""The figures that the cost model knows a machine or a cluster by. Times are seconds, and rates are per second."""

from typing import Annotated

from msgspec import Meta, Struct

from placedc.layout.limits import MAX_RANKS
from placedc.plan.paths import PathLike
from placedc.plan.toml_file import read_toml

Rate = Annotated[float, Meta(ge=1, le=1e24)]
Delay = Annotated[float, Meta(ge=0, le=1e3)]


class Link(Struct, frozen=True):
    latency: Delay
    bandwidth: Rate  # bytes that one rank receives while all of them do


class Device(Struct, frozen=True):
    """One rank's share of a host, or one GPU."""

    flops: Rate  # of f32 matmuls
    flops_16bit: Rate
    memory_bandwidth: Rate  # bytes of weights read
    element_bandwidth: Rate  # bytes of the results of elementwise ops, counted before they are fused
    kernel_latency: Delay
    ranks_per_host: Annotated[int, Meta(ge=1)]  # consecutive ranks share a host
    link: Link  # inside a host


class Hardware(Struct, frozen=True, omit_defaults=True):
    """The defaults are round figures for a server core, an H100 with NVLink, and 200 Gbit/s for each rank."""

    cpu: Device = Device(1e11, 1e11, 1.5e10, 4e10, 1e-6, MAX_RANKS, Link(3e-6, 8e9))
    cuda: Device = Device(4e13, 6e14, 2.5e12, 4e12, 3e-6, 8, Link(8e-6, 3e11))
    network: Link = Link(2e-5, 2.5e10)

    @staticmethod
    def read(path: PathLike) -> "Hardware":
        """What the file leaves out keeps its default."""
        return read_toml(path, Hardware)

    def device(self, name: str) -> Device:
        return self.cuda if name == "cuda" else self.cpu


BUILT_IN = Hardware()
