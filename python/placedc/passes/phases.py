"""The phases and their passes, in order. Each pass leaves a module that verifies, prints and parses again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from placedc.ir.attributes import PhaseName
from placedc.passes.link.abstract_shares import abstract_shares
from placedc.passes.link.bind_sizes import bind_sizes
from placedc.passes.link.bufferize import bufferize
from placedc.passes.link.lower_exchanges import lower_exchanges
from placedc.passes.link.plan_memory import plan_memory
from placedc.passes.link.verify import verify_link
from placedc.passes.link.verify_schedule import verify_schedule
from placedc.passes.local.alias_slices import alias_slices
from placedc.passes.local.bound_keys import bound_keys
from placedc.passes.local.fold_constants import fold_constants
from placedc.passes.local.fuse import fuse
from placedc.passes.local.hoist_slices import hoist_slices
from placedc.passes.local.legalize import legalize
from placedc.passes.local.merge_kernels import merge_kernels
from placedc.passes.local.merge_writes import merge_writes
from placedc.passes.local.narrow_attention import narrow_attention
from placedc.passes.local.outline_loops import outline_loops
from placedc.passes.local.overlap_exchanges import overlap_exchanges
from placedc.passes.local.partition import partition
from placedc.passes.local.scatter_in_place import scatter_in_place
from placedc.passes.local.simplify import simplify
from placedc.passes.local.sort_groups import sort_groups
from placedc.passes.local.split_reductions import split_reductions
from placedc.passes.local.undo_scatters import undo_scatters
from placedc.passes.local.verify import verify_local
from placedc.passes.options import Options
from placedc.passes.pipeline.pin_terms import pin_terms
from placedc.passes.pipeline.repeat_collectives import repeat_collectives
from placedc.passes.pipeline.schedule import schedule
from placedc.passes.pipeline.schedule_training import schedule_training
from placedc.passes.pipeline.split_microbatches import split_microbatches
from placedc.passes.pipeline.verify import verify_pipeline
from placedc.passes.place.assign_placements import assign_placements
from placedc.passes.place.cut_stages import cut_stages
from placedc.passes.place.refine_splits import refine_splits
from placedc.passes.place.spread_sizes import spread_sizes
from placedc.passes.place.verify import verify_place
from placedc.passes.prepare.expand_attention import expand_attention
from placedc.passes.prepare.guard_state import guard_state
from placedc.passes.prepare.narrow_weights import narrow_weights
from placedc.passes.prepare.pack_tokens import pack_tokens
from placedc.passes.prepare.recompute import recompute
from placedc.passes.prepare.verify import verify_prepare
from placedc.passes.shard.bucket_boxings import bucket_boxings
from placedc.passes.shard.commit_state import commit_state
from placedc.passes.shard.infer_sbp import infer_sbp
from placedc.passes.shard.insert_boxing import insert_boxing
from placedc.passes.shard.keep_at_experts import keep_at_experts
from placedc.passes.shard.narrow_matmuls import narrow_matmuls
from placedc.passes.shard.search_sbp import search_sbp
from placedc.passes.shard.verify import verify_shard
from placedc.passes.shard.widen_partials import widen_partials
from placedc.targets.cpu.pack_weights import pack_weights
from placedc.targets.cpu.winograd import winograd
from placedc.targets.cuda.defer_checks import defer_checks
from placedc.targets.cuda.fuse_horizontally import fuse_horizontally
from placedc.targets.cuda.fuse_prologues import fuse_prologues
from placedc.targets.cuda.merge_matmuls import merge_matmuls
from placedc.targets.cuda.merge_reductions import merge_reductions
from placedc.targets.cuda.narrow_factors import narrow_factors
from placedc.targets.cuda.pad_matmuls import pad_matmuls
from placedc.targets.cuda.save_softmax import save_softmax
from placedc.targets.cuda.split_concats import split_concats
from placedc.targets.cuda.split_keys import split_keys
from placedc.targets.cuda.split_matmuls import split_matmuls
from placedc.targets.cuda.split_ordered import split_ordered

Pass = Callable[[ir.Module, Options], None]


class Phase(NamedTuple):
    name: PhaseName
    passes: tuple[Pass, ...]
    verifiers: tuple[Pass, ...]  # of what the passes leave, and the next phase counts on

    @property
    def steps(self) -> tuple[Pass, ...]:
        return (*self.passes, *self.verifiers)


PREPARE = Phase(
    "prepare",
    (
        pack_tokens,
        narrow_weights,
        recompute,
        guard_state,
        expand_attention,
    ),
    (verify_prepare,),
)
PLACE = Phase(
    "place",
    (
        cut_stages,
        assign_placements,
        spread_sizes,
        refine_splits,
    ),
    (verify_place,),
)
PIPELINE = Phase(
    "pipeline",
    (
        split_microbatches,
        repeat_collectives,
        pin_terms,
        schedule_training,
        schedule,
    ),
    (verify_pipeline,),
)
SHARD = Phase(
    "shard",
    (
        search_sbp,
        infer_sbp,
        keep_at_experts,
        insert_boxing,
        commit_state,
        widen_partials,
        bucket_boxings,
        narrow_matmuls,
    ),
    (verify_shard,),
)
LOCAL = Phase(
    "local",
    (
        outline_loops,
        partition,
        legalize,
        sort_groups,
        simplify,
        hoist_slices,
        narrow_attention,
        bound_keys,
        save_softmax,
        scatter_in_place,
        merge_writes,
        undo_scatters,
        winograd,
        pack_weights,
        narrow_factors,
        merge_matmuls,
        pad_matmuls,
        split_ordered,
        fold_constants,
        split_matmuls,
        split_reductions,
        split_concats,
        fuse,
        overlap_exchanges,
        merge_kernels,
        fuse_prologues,
        split_keys,
        merge_reductions,
        fuse_horizontally,
        alias_slices,
    ),
    (verify_local,),
)
LINK = Phase(
    "link",
    (
        defer_checks,
        bufferize,
        abstract_shares,
        bind_sizes,
        plan_memory,
        lower_exchanges,
    ),
    (verify_link, verify_schedule),
)

GLOBAL_PHASES = (PREPARE, PLACE, PIPELINE, SHARD)  # on the whole program, with global shapes
LOCAL_PHASES = (LOCAL, LINK)  # on what each worker runs, with the shapes of its shards
PHASES = (*GLOBAL_PHASES, *LOCAL_PHASES)


def steps_of(phases: Sequence[Phase]) -> list[Pass]:
    return [step for phase in phases for step in phase.steps]


def name_of(step: Pass) -> str:
    return step.__name__.replace("_", "-")
