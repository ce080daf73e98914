"""Input files as people save them: the same values, or the cause."""

import io
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import placedc as pc
from placedc.arrays import without_loss
from placedc.cli.main import main

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Double(torch.nn.Module):
    def forward(self, features):
        return features * 2


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    pc.compile(Double(), (torch.from_numpy(X),)).save(path := tmp_path_factory.mktemp("files") / "double.plan")
    return str(path)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


SAME = {
    "columns first.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npz": lambda path: np.savez(path, features=X.astype(">f4")),
    "from a tensor.npz": lambda path: np.savez(path, torch.from_numpy(X)),
    "really npy.npz": lambda path: path.write_bytes(npy(X)),
    "no suffix": lambda path: path.write_bytes(npy(X)),
    "by the Finder.zip": lambda path: zipped(
        path, {"in/": "", "in/features.npy": npy(X), "in/.DS_Store": "?", "__MACOSX/in/._features.npy": "?"}
    ),
    "données.SafeTensors": lambda path: safetensors.torch.save_file(
        {"features": torch.from_numpy(X)}, path, {"format": "pt"}
    ),
}
REFUSED = {
    "doubles.npy": (lambda path: np.save(path, X.astype(float)), "compiled for float32[2, 3], and got float64"),
    "one row.npy": (lambda path: np.save(path, X[0]), "wrong shape"),
    "strings.npy": (lambda path: np.save(path, X.astype(str)), "wrong dtype"),
    "dict.npy": (lambda path: np.save(path, {"features": X}), "np.savez(path, **arrays)"),
    "dict.npz": (lambda path: np.savez(path, {"features": X}), "np.savez(path, **arrays)"),
    "torch.pt": (lambda path: torch.save({"features": torch.from_numpy(X)}, path), "is from torch.save"),
    "text.zip": (lambda path: zipped(path, {"features.csv": "1,2,3"}), "`features.csv`, which is damaged or is not"),
    "cut.npy": (lambda path: path.write_bytes(npy(X)[:-4]), "is damaged"),
    "empty.npz": (lambda path: path.write_bytes(b""), "is damaged"),
    "capital.npz": (lambda path: np.savez(path, Features=X), "Did you mean `features`"),
    "fp8.safetensors": (
        lambda path: safetensors.torch.save_file({"features": torch.ones(2, 3).to(torch.float8_e4m3fn)}, path),
        "`features` as F8_E4M3",
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_save_the_same_values(plan, name, tmp_path):
    SAME[name](tmp_path / name)
    assert main(["run", plan, str(tmp_path / name), "-o", str(tmp_path / "out.npz")]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["output"], X * 2)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(plan, name, tmp_path, capsys):
    save, message = REFUSED[name]
    save(tmp_path / name)
    assert main(["run", plan, str(tmp_path / name)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("value", "dtype"), [(np.int8(-1), "uint8"), (np.uint64(2**63), "int64"), (0.1, "float32")])
def test_no_value_is_converted_with_loss(value, dtype):
    with pytest.raises(pc.InputError, match="without loss"):
        without_loss(np.array([value]), np.dtype(dtype), "x", pc.InputError)
