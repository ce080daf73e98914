"""RNN, GRU and LSTM layers, and packed sequences."""

import copy

import pytest
import torch
from conformance.programs import compile_gradients, compile_results, eager_gradients, eager_results
from conformance.samples import Sample
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import placedc as pc
from compare import assert_matches
from placedc.frontend.interpreted import Interpreted
from training_models import Loss, check_training

SPLIT = {"placement": "cpu:0,1", "sbp": {"x": "S(0)"}}


def padded(model, x):
    model.rnn.flatten_parameters()
    return model.rnn(x)


def packed(model, x):
    outputs, last = model.rnn(pack_padded_sequence(x, [1, 3, 2], batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(outputs, batch_first=True, padding_value=2.0, total_length=4)[0], last


def test_inference_with_new_weights():
    model = Loss(padded, rnn=nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.5)).eval()
    other, x = copy.deepcopy(model), torch.randn(4, 2, 3)
    other.rnn.reset_parameters()
    with pc.load(pc.compile(model, (x,), **SPLIT), weights=other.state_dict()) as run, torch.no_grad():
        assert_matches(run(x), other(x))


def test_training_under_a_split():
    rnn = nn.LSTM(3, 4, batch_first=True, proj_size=2, bias=False)
    model = Loss(lambda m, x: padded(m, x)[0].sum(), rnn=rnn)
    check_training(model, [(x,) for x in torch.randn(2, 4, 2, 3)], **SPLIT)


def test_packed_sequences():
    model = Loss(packed, rnn=nn.GRU(3, 4, bidirectional=True))
    sample = Sample.of(model, torch.randn(3, 3, 3))
    assert_matches(compile_results([sample], [sample], interpret=True)([sample]), eager_results(sample))
    assert_matches(compile_gradients([sample], [sample], interpret=True)([sample]), eager_gradients(sample))


def test_dropout_between_layers():
    """At a probability of 1, its result is not random."""
    model, x = nn.RNN(3, 4, 2, dropout=1.0, nonlinearity="relu"), torch.randn(2, 3, 3)
    with torch.no_grad():
        assert_matches(Interpreted(model, (x,))(x), model(x))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [(lambda x: (x[:, :, 0] > 0).sum(0), "depend on the data"), (lambda x: [1, 2], "longest first")],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(Loss(lambda m, x: pack_padded_sequence(x, lengths(x)).data), (torch.ones(2, 2, 1),))
