"""Operators outside the table run in torch, and the user is told."""

import pytest
import torch
import torch.nn.functional as F
from helpers.torch_compile import assert_as_eager, compiled, modules  # noqa: F401
from torch import randn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Tilery leaves")


def mixed(x):
    return torch.lgamma(x.exp() + 1).T.reshape(-1).sin().cummax(0)[0] * 2 + torch.lgamma(x.abs()).sum()


def test_one_warning_lists_them(modules):  # noqa: F811
    with pytest.warns(UserWarning, match="Tilery leaves") as caught:
        assert_as_eager(mixed, (randn(3, 4),), (randn(3, 4),))
    (message,) = (str(each.message) for each in caught if "Tilery" in str(each.message))
    assert message.splitlines()[1:] == [
        f"  aten.{name}.default: it is not in the table" for name in ("lgamma", "cummax")
    ]
    assert len(modules) == 3


def test_an_option_makes_them_an_error():
    with pytest.raises(Exception, match=r"fallback is off.*\n.*aten.lgamma.default"):
        compiled(mixed, options={"fallback": False})(randn(3, 4))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"falback": False}}, "unknown option 'falback'"),
        ({"options": {"fallback": "no"}}, "True or False"),
        ({"mode": "max-autotune"}, "has no modes"),
    ],
)
def test_bad_options(given, message):
    with pytest.raises(Exception, match=message):
        compiled(mixed, **given)(randn(3, 4))


def test_the_reason_for_an_operator_that_is_in_the_table():
    with pytest.warns(UserWarning, match="aten.mul.Tensor: a tensor is torch.complex64"):
        assert_as_eager(lambda x: (torch.view_as_complex(x + 1) * 1j).abs().exp(), (randn(3, 2),))


def test_torchs_views_of_a_saved_image_have_the_layout_that_they_were_traced_with():
    def function(x, w):
        return F.conv2d(x, w).sigmoid().view(2, -1).digamma().sum() + F.conv2d(x, w * 2).as_strided((5,), (3,)).square()

    assert_as_eager(function, (randn(2, 3, 5, 5), (randn(4, 3, 2, 2) / 9).requires_grad_()), tolerance=1e-4)


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        calls = [(torch.tensor(each),) for each in ([1.0, -1, 2], [-1.0, -1, -1], [-1.0, 5, -2])]
        assert_as_eager(lambda x: ((x * 2)[x > 0].exp() + 1, x * x.sum().item()), *calls)


def test_torchs_random_operators_keep_their_order():
    def function(x):
        return torch.poisson(x.exp().lgamma().abs() + 5), torch.poisson(x.abs() + 50)

    x = randn(30)
    torch.testing.assert_close(*((torch.manual_seed(3), each(x))[1] for each in (compiled(function), function)))


def test_recomputed_dropout_has_the_same_mask():
    x = torch.ones(100, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y.detach())


def test_branches_and_a_users_operator():
    @torch.library.custom_op("tilery_tests::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    def function(x):
        bump(y := x * 2)
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), [y]) + 1

    with pytest.warns(UserWarning, match=r"(?s)tilery_tests.bump.*cond"):
        assert_as_eager(function, (torch.ones(3),), (-torch.ones(3),))


def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    x, y = torch.arange(6.0), torch.arange(6.0)
    assert compiled(function)(x[:4], x[2:]).tolist() == function(y[:4], y[2:]).tolist()
    assert x.tolist() == y.tolist()


def test_the_error_for_a_backward_pass_that_torch_compiles_twice():
    function = compiled(lambda x: F.adaptive_avg_pool2d(x, (2, 4)), dynamic=True, options={"fallback": False})
    with pytest.raises(Exception, match="fallback is off.*of the backward pass"):
        function(randn(3, 5, 6, requires_grad=True)).sum().backward()


def test_a_strided_view_reaches_beyond_a_view_of_a_view():
    assert_as_eager(lambda x: (x + 1)[:4][::2].as_strided((8,), (1,)) * 2, (randn(10),))


@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 1).as_strided(x.shape, (6, 1)) * 2, lambda x: (x + 1)[:, :6].as_strided((8,), (1,)) * 2],
    ids=["view", "base"],
)
def test_strides_that_leave_no_gaps_only_at_the_first_size(function):
    fast = compiled(function, dynamic=True)
    for x in (randn(3, 6), randn(3, 7), randn(4, 9)):
        torch.testing.assert_close(fast(x), function(x))


@pytest.mark.sweep
def test_a_saved_tensor_that_is_none():
    assert_as_eager(lambda x: torch.linalg.eigvals(x * 2).abs(), (randn(3, 3, requires_grad=True),), tolerance=1e-4)
