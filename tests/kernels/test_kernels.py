import numpy as np
import pytest
from scipy import special

import kronfit as kf
from kronfit import kernels
from kronfit.kernels import factor
from kronfit.kernels.factor import Factor

k = kf.kernels
PLANE = np.random.default_rng(0).uniform(size=(6, 2))
TIMES = np.array([[1.0], [2], [3], [6], [10], [11]])
CODES = np.arange(6.0)[:, None]
LINKS = np.zeros((6, 6))
LINKS[[0, 1, 3], [1, 2, 4]] = 1  # a path of three, a pair, and an island
LINKS += LINKS.T
LAPLACIAN = np.diag(LINKS.sum(axis=1)) - LINKS

CASES = [
    *((k.matern(nu=nu), PLANE) for nu in (0.3, 0.5, 1, 1.5, 2, 2.5, 7.2)),
    *((kind(anisotropic=True), PLANE) for kind in (k.exponential, k.gaussian, k.matern)),
    (k.exponential(), PLANE),
    (k.exponential(), TIMES),
    (k.gaussian(), PLANE),
    (k.ar1(), TIMES),
    (k.ar1(), TIMES / 3),
    (k.rw1(), TIMES),
    (k.periodic(period=3.5), TIMES),
    (k.iid(), CODES),
    (k.cs(), CODES),
    (k.unstructured(), CODES[:3]),
    (k.known(np.eye(6) + 1), CODES),
    *((kind(LINKS), CODES) for kind in (k.leroux, k.icar, k.bym2)),
]


@pytest.mark.parametrize(("kernel", "points"), CASES, ids=lambda v: getattr(v, "name", ""))
def test_derivatives_diagonal_and_markov_form(kernel, points, monkeypatch):
    monkeypatch.setattr(factor, "LONG", 2)  # so that a Markov kernel is applied by recursion
    kernel, eye = kernel.bind(points), np.eye(len(points))
    values = {
        p.name: p.scale.natural(p.scale.working(p.start) + 0.3) for p in kernel.parameters(points)
    }
    own = Factor(kernel, points, values)
    assert np.linalg.eigvalsh(own.matrix).min() > -1e-12
    np.testing.assert_allclose(own.variance(points), own.matrix.diagonal())
    np.testing.assert_allclose(own.apply(eye, 1), own.matrix, atol=1e-12)
    for name, value in values.items():
        up, down = (own.at(values | {name: value + h}).matrix for h in (1e-6, -1e-6))
        np.testing.assert_allclose(own.derivative(name), (up - down) / 2e-6, atol=1e-6)
        np.testing.assert_allclose(own.apply(eye, 1, name), own.derivative(name), atol=1e-10)


def test_parameterisations():
    assert k.exponential(range=3).matrix([0, 2])[0, 1] == pytest.approx(np.exp(-2 / 3))
    assert k.gaussian(range=2).matrix([0, 2])[0, 1] == pytest.approx(np.exp(-0.5))
    assert k.ar1(rho=-0.5).matrix([1, 2, 6], [10])[:, 0] == pytest.approx(
        [-(0.5**9), 0.5**8, 0.5**4]
    )
    assert k.rw1(anchored=True).matrix([2001, 2002, 2005]).tolist() == [
        [1, 1, 1],
        [1, 2, 2],
        [1, 2, 5],
    ]
    assert k.periodic(period=4, length=2).matrix([0], [2, 4])[0] == pytest.approx([np.exp(-0.5), 1])
    assert k.unstructured(sd_2=3, cor_1_2=0.5).matrix([0, 1]) == pytest.approx(
        np.array([[1, 1.5], [1.5, 9]])
    )
    np.testing.assert_allclose(
        np.linalg.inv(k.leroux(LINKS, mix=0.7).matrix()),
        0.7 * LAPLACIAN + 0.3 * np.eye(6),
        atol=1e-12,
    )


@pytest.mark.parametrize("nu", [0.5, 1, 1.5, 2.5, 3.3])
def test_matern(nu):
    kernel, x = k.matern(nu=nu, range=2), np.sqrt(2 * nu) * 1.3 / 2
    expected = 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x)
    assert kernel.matrix([0, 1.3])[0] == pytest.approx([1, expected])
    distance = kernel.practical_range(kernel.fixed)
    assert kernel.matrix([0, distance])[0, 1] == pytest.approx(0.1, abs=1e-5)


def test_anisotropy_stretches_the_range_along_an_axis():
    kernel = k.exponential(anisotropic=True, range=1, stretch_x=np.log(4), stretch_xy=0)
    assert kernel.matrix([[0, 0]], [[2, 0], [0, 0.5]])[0] == pytest.approx([np.exp(-1)] * 2)
    assert "0 degrees" in kernel.describe(kernel.fixed)[1]
    assert "4 times" in kernel.describe(kernel.fixed)[1]


def test_icar_is_scaled_on_each_component_and_an_island_is_independent():
    matrix = k.icar(LINKS).matrix()
    for part in (slice(0, 3), slice(3, 5)):
        inverse = np.linalg.pinv(LAPLACIAN[part, part])
        np.testing.assert_allclose(
            matrix[part, part], inverse / np.exp(np.log(inverse.diagonal()).mean())
        )
    assert matrix[5].tolist() == [0, 0, 0, 0, 0, 1]
    assert not matrix[:3, 3:].any()
    np.testing.assert_allclose(k.bym2(LINKS, mix=0.25).matrix(), 0.25 * matrix + 0.75 * np.eye(6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k.exponential(range=-1), "above 0"),
        (lambda: k.exponential(rnage=1), "no parameter 'rnage'"),
        (lambda: k.exponential().matrix([0, 1]), "a value for range"),
        (lambda: k.exponential(range=1).matrix([0, np.nan]), "finite"),
        (lambda: k.ar1(rho=-0.5).matrix([0, 0.5]), "whole steps"),
        (lambda: k.cs(rho=-0.6).matrix([0, 1, 2]), "-1/2"),
        (lambda: k.leroux(LINKS, mix=1), "between 0 and 1"),
        (lambda: k.known([[0, 1], [1, 0]]), "not a covariance"),
        (lambda: k.periodic(), "needs its period"),
        (lambda: k.unstructured().matrix(range(50)), "at most 20"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(kf.InputError, match=message):
        call()


@pytest.mark.parametrize("nu", [0.06, 0.3, 0.5, 1, 1.5, 2, 2.5, 7.3, 30])
def test_the_tabulated_matern_kernel_is_the_bessel_function(nu):
    r = np.exp(np.random.default_rng(0).uniform(-14, 3, 5000))
    kernel, x, scale = kernels.Matern(nu), (2 * nu) ** 0.5 * r, 2 ** (1 - nu) / special.gamma(nu)
    np.testing.assert_allclose(
        kernel.profile(r.copy()), scale * x**nu * special.kv(nu, x), 0, 1e-12
    )
    decline = scale * x ** (nu + 1) * special.kv(nu - 1, x)
    np.testing.assert_allclose(kernel.decline(r.copy(), None), decline, 0, 1e-11)
    assert (kernel.profile(np.zeros(1)), kernel.decline(np.zeros(1), None)) == (1, 0)
