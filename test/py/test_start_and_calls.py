"""What makes a start and a call quick must change nothing else."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import placedc as pc
from compare import Function, assert_matches


class Lookup(torch.nn.Module):
    def forward(self, table, rows):
        return {"whole": table * 2, "picked": table[rows]}


@pytest.mark.parametrize("rows", [3, 3000])
def test_arrays_give_the_same_results_whichever_way_they_go(rows):
    table, picks = torch.randn(rows, 5), torch.tensor([2, 0])
    expected = Lookup()(table, picks)
    read_only = table.numpy().copy()
    read_only.flags.writeable = False
    with pc.load(pc.compile(Lookup(), (table, picks))) as run:
        first = run(table.numpy(), picks.numpy())
        with pytest.raises(pc.InputError, match="out of range"):
            run(np.zeros((rows, 5), np.float32), np.array([rows, 0]))
        with pytest.raises(pc.InputError, match="`rows` has the wrong dtype"):
            run(table.numpy(), picks.int().numpy())
        for given in (np.asfortranarray(table), read_only, table.numpy().astype(">f4"), table):
            assert_matches(run(given, picks.numpy()), expected)
        run(np.ones((rows, 5), np.float32), picks.numpy())
    assert_matches(first, expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_ctrl_c_at_any_line_leaves_no_pointer_to_the_callers_memory(convert):
    zeros, strided = convert(np.zeros(9000, np.float32)), np.ones(18000, np.float32)[::2]

    def interrupt_after(lines):
        def trace(frame, event, arg):
            is_in_call = frame.f_globals["__name__"].rpartition(".")[2] in ("call", "io_buffers", "buffers", "schedule")
            if is_in_call and event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    with pc.load(pc.compile(Function(torch.add), (torch.zeros(9000), torch.zeros(9000)))) as run:
        for count in itertools.count():
            before, result = sys.gettrace(), None
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt_after(iter(range(count))))
                result = run(zeros, zeros)
            sys.settrace(before)
            strided += 1
            assert (run.sharded(strided, strided).numpy() == 2 * strided).all()
            if result is not None:
                break
    assert count > 20


def test_an_entry_that_cannot_be_exported_is_named():
    entries = {"fits": ((torch.zeros(4),), {}), "wide": ((torch.zeros(5),), {})}
    with pytest.raises(pc.CompileError, match="of the entry 'wide' failed"):
        pc.compile(torch.nn.Linear(4, 4), entries=entries)


def _in_fresh_process(script, folder):
    subprocess.run([sys.executable, "-c", f"import sys, numpy, placedc\n{script}"], cwd=folder, check=True)


def test_a_plan_without_bfloat16_starts_without_its_library(tmp_path):
    pc.compile(torch.nn.Linear(4, 4), (torch.randn(2, 4),)).save(tmp_path / "m.plan")
    script = "placedc.load('m.plan')(numpy.ones((2, 4), 'f')); assert 'ml_dtypes' not in sys.modules"
    _in_fresh_process(script, tmp_path)


def test_bfloat16_weights_are_read_by_a_process_that_has_seen_none(tmp_path):
    pc.compile(torch.nn.Linear(4, 4, bias=False), (torch.randn(2, 4),)).save(tmp_path / "m.plan")
    safetensors.torch.save_file({"weight": torch.full((4, 4), 0.5, dtype=torch.bfloat16)}, tmp_path / "w.safetensors")
    _in_fresh_process(
        "assert (placedc.load('m.plan', weights='w.safetensors')(numpy.ones((2, 4), 'f')) == 2).all()", tmp_path
    )


def test_bfloat16_can_be_named_in_a_process_that_has_seen_none(tmp_path):
    _in_fresh_process("assert placedc.from_local({}, 'cpu:0', 'B', [2], 'bfloat16').dtype.name == 'bfloat16'", tmp_path)
    assert pc.from_local({0: torch.ones(2)}, "cpu:0", "B", dtype=torch.float32).dtype == np.float32
    with pytest.raises(pc.InputError, match="not 'bf16'"):
        pc.from_local({}, "cpu:0", "B", [2], "bf16")
