"""The matrix factorisations against NumPy's in f64, through the calls that JAX makes of LAPACK."""

import numpy as np
import pytest

import pumice
from stablehlo_calls import compiled

LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
SHAPES = [(1, 1), (2, 2), (6, 6), (9, 4), (4, 9), (1, 5), (33, 33)]


def cases(shapes=SHAPES, usual=(6, 6), samples_lavapipe=False):
    """Every type and shape on the CPU and on lavapipe. The default run has one shape and two types."""
    sampled = {("cpu", "float32", usual), ("cpu", "complex128", usual)} | (
        {("vulkan", "float32", usual)} if samples_lavapipe else set()
    )
    every = [(device, dtype, shape) for device in ("cpu", "vulkan") for dtype in LETTERS for shape in shapes]
    listed = [
        pytest.param(
            *case, marks=() if case in sampled else pytest.mark.slow, id="{}-{}-{}x{}".format(*case[:2], *case[2])
        )
        for case in every
        if case[0] == "cpu" or case[2] == usual
    ]
    return pytest.mark.parametrize(("device", "dtype", "shape"), listed, indirect=["device"])


SQUARE = [shape for shape in SHAPES if shape[0] == shape[1]]


def lapack(device, routine, operands, results, options=None, **settings):
    numbers = {
        key: f"{ord(value)} : ui8" if isinstance(value, str) else str(value).lower() for key, value in settings.items()
    }
    attributes = (
        f'call_target_name = "lapack_{LETTERS[operands[0].dtype.name]}{routine}_ffi", '
        f"mhlo.backend_config = {{{', '.join(f'{key} = {value}' for key, value in numbers.items())}}}"
    )
    return compiled(device, "stablehlo.custom_call", operands, results, attributes, **options or {})(*operands)


def random(dtype, *shape, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def awkward(dtype, shape):
    """A batch: plain, of rank one, with a repeated and a zero column, zero, the identity, graded, huge and tiny."""
    plain = random(dtype, *shape)
    repeats = plain.copy()
    repeats[:, -1], repeats[:, shape[1] // 2] = plain[:, 0], 0
    graded = plain * np.logspace(0, -12, shape[0])[:, None] * np.logspace(-6, 0, shape[1])
    extreme = 2.0 ** (np.finfo(dtype).maxexp * 0.8)
    batch = [
        plain,
        plain[:, :1] @ plain[:1],
        repeats,
        0 * plain,
        np.eye(*shape),
        graded,
        plain * extreme,
        plain / extreme,
    ]
    return np.stack(batch).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def vectors(a, length, dtype=None):
    return np.empty((*a.shape[:-2], length), dtype or a.dtype)


def info(a):
    return np.empty(a.shape[:-2], np.int32)


def errors(got, exact):
    """For each matrix, the greatest error over its greatest element."""
    scale = abs(exact).max((-1, -2), initial=0)
    return abs(got - exact).max((-1, -2), initial=0) / np.where(scale == 0, 1, scale)


def assert_accurate(a, *measured):
    """Rounding errors add up as a random walk does."""
    roundings = np.array(measured) / np.finfo(a.dtype).eps
    assert (roundings <= 4 * max(a.shape[-2:]) ** 0.5).all(), roundings.astype(float).round(1)


def wide(*arrays):
    return [x.astype(np.clongdouble) for x in arrays]


def unorthogonality(q):
    return errors(adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[-1]), (len(q), q.shape[-1], q.shape[-1])))


def assert_close(got, expected):
    tolerance = 500 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * abs(expected).max(initial=0))


def qr(device, a):
    packed, taus = lapack(device, "geqrf", [a], [a, vectors(a, min(a.shape[-2:]))])
    tall = packed[..., : taus.shape[-1]]
    (q,) = lapack(device, "ungqr" if np.iscomplexobj(a) else "orgqr", [tall, taus], [tall])
    return q, np.triu(packed)[..., : taus.shape[-1], :]


def eigh(device, a, uplo="L", **options):
    results = [a, vectors(a, a.shape[-1], a.real.dtype), info(a)]
    return lapack(device, "heevd" if np.iscomplexobj(a) else "syevd", [a], results, options, mode="V", uplo=uplo)


def svd(device, a, mode):
    *batch, rows, columns = a.shape
    count = min(rows, columns)
    left = np.empty((*batch, rows, rows if mode == "A" else count), a.dtype)
    right = np.empty((*batch, columns if mode == "A" else count, columns), a.dtype)
    return lapack(device, "gesdd", [a], [a, vectors(a, count, a.real.dtype), left, right, info(a)], mode=mode)[1:]


def lu(device, a):
    return lapack(device, "getrf", [a], [a, vectors(a, min(a.shape[-2:]), np.int32), info(a)])


@cases(usual=(9, 4), samples_lavapipe=True)
def test_qr_has_lapacks_signs(device, dtype, shape):
    a = awkward(dtype, shape)
    ours, theirs = qr(device, a), np.linalg.qr(a)
    q, r = wide(*ours)
    assert_accurate(a, errors(q @ r, a), unorthogonality(q))
    for index in (0, 3, 4, 6, 7):  # whose factors rounding errors do not decide
        for own, lapacks in zip(ours, theirs, strict=True):
            assert_close(own[index], lapacks[index])


@cases(SQUARE)
def test_eigenvalues_and_vectors_are_accurate(device, dtype, shape):
    a = awkward(dtype, shape)
    a = a + adjoint(a)
    v, w, failures = eigh(device, np.where(np.tri(*shape), a, np.nan))
    exact = np.linalg.eigvalsh(a.astype(np.complex128))[:, None]
    v, values = wide(v, w[:, None])
    assert_accurate(a, errors(v * values @ adjoint(v), a), unorthogonality(v), errors(values, exact))
    assert not failures.any()
    assert (np.diff(w) >= 0).all()


@pytest.mark.parametrize("mode", ["A", pytest.param("S", marks=pytest.mark.slow)])
@cases(usual=(4, 9))
def test_singular_values_and_vectors_are_accurate(device, dtype, shape, mode):
    a, count = awkward(dtype, shape), min(shape)
    s, u, vh, failures = svd(device, a, mode)
    exact = np.linalg.svd(a.astype(np.complex128), compute_uv=False)[:, None]
    u, values, vh = wide(u, s[:, None], vh)
    product = u[..., :count] * values @ vh[:, :count]
    assert_accurate(a, errors(product, a), unorthogonality(u), unorthogonality(adjoint(vh)), errors(values, exact))
    assert not failures.any()
    assert (np.diff(s) <= 0).all()


@cases()
def test_lu_takes_the_largest_pivots(device, dtype, shape):
    a, count = awkward(dtype, shape), min(shape)
    packed, pivots, failures = lu(device, a)
    for matrix, rows in zip(a, pivots - 1, strict=True):
        for step, row in enumerate(rows):
            matrix[[step, row]] = matrix[[row, step]]
    lower, upper = wide((np.tril(packed, -1) + np.eye(*shape))[..., :count], np.triu(packed)[:, :count])
    assert_accurate(a, errors(lower @ upper, a) / 2)
    assert abs(lower).max() <= (1.5 if "complex" in dtype else 1)
    assert failures[[0, 3, 4]].tolist() == [0, 1, 0]


@cases(SQUARE)
def test_cholesky_names_the_first_minor_that_is_not_positive(device, dtype, shape):
    x = random(dtype, 2, shape[0], 3 * shape[0])
    a = x @ adjoint(x)
    a[1, shape[0] // 2, shape[0] // 2] = -1
    factor, failures = lapack(device, "potrf", [a], [a, info(a)], uplo="U")
    assert_close(np.triu(factor[0]), np.linalg.cholesky(a[0], upper=True))
    assert failures.tolist() == [0, shape[0] // 2 + 1]


def cycle(dtype, order):
    """On which the usual shifts make no progress."""
    return np.roll(np.eye(order, dtype=dtype), 1, 0)[None]


@cases(SQUARE)
def test_schur_forms_are_accurate(device, dtype, shape):
    a = np.concatenate([awkward(dtype, shape), cycle(dtype, shape[0])])
    values = [vectors(a, shape[0])] * (1 if "complex" in dtype else 2)
    t, z, *_, failures = lapack(device, "gees", [a], [a, a, *values, info(a), info(a)], mode="V", sort="N")
    assert not failures.any()
    assert not np.tril(t, -1 if "complex" in dtype else -2).any()
    batch, row = np.nonzero(t.diagonal(-1, 1, 2))
    np.testing.assert_array_equal(t[batch, row, row], t[batch, row + 1, row + 1])
    assert (np.sign(t[batch, row, row + 1]) == -np.sign(t[batch, row + 1, row])).all()
    t, z = wide(t, z)
    assert_accurate(a, errors(z @ t @ adjoint(z), a) / 2, unorthogonality(z) / 2)


def eig(device, a):
    v = np.empty(a.shape, np.result_type(a, 1j))
    results = [*[vectors(a, a.shape[-1])] * (1 if np.iscomplexobj(a) else 2), v, v, info(a)]
    *w, left, right, _ = lapack(device, "geev", [a], results, compute_left="V", compute_right="V")
    return w[0] + 1j * w[1] if len(w) == 2 else w[0], left, right


@pytest.mark.slow
@cases(SQUARE)
def test_general_eigenvectors_have_small_residuals(device, dtype, shape):
    jordan = np.eye(shape[0], dtype=dtype) + np.eye(shape[0], k=1, dtype=dtype)
    a = np.concatenate([awkward(dtype, shape), cycle(dtype, shape[0]), jordan[None]])
    w, left, right = wide(*eig(device, a))
    scale = abs(a).max((1, 2)) * shape[0] ** 0.5 + np.finfo(dtype).tiny
    residuals = [a @ right - right * w[:, None], adjoint(a) @ left - left * w[:, None].conj()]
    lengths = [abs(np.linalg.norm(v, axis=1) - 1).max(1) for v in (left, right)]
    assert_accurate(a, *(abs(x).max((1, 2)) / scale for x in residuals), *lengths)
    if "complex" not in dtype:
        assert not np.where(w.imag[:, None] == 0, right.imag, 0).any()
        np.testing.assert_array_equal(np.sort(w), np.sort(w.conj()))


def test_balancing_keeps_the_eigenvalues_of_a_badly_scaled_matrix():
    a, scales = random("float32", 6, 6), np.float32(2) ** np.arange(0, 48, 8, dtype="f")
    assert_close(np.sort(eig("cpu", a * scales / scales[:, None])[0]), np.sort(np.linalg.eigvals(a)))


@pytest.mark.parametrize("settings", ["LLNN", "RLCU", "LUTN", "RUNN"])
def test_triangular_systems_read_only_their_triangle(settings):
    side, uplo, operation, diag = settings
    a, b = (
        random("complex64", 5, 5) + 4 * np.eye(5, dtype="f"),
        random("complex64", *((5, 3) if side == "L" else (3, 5))),
    )
    given = np.where(np.tri(5, k=-(diag == "U")) if uplo == "L" else np.tri(5).T, a, np.nan)
    (x,) = lapack("cpu", "trsm", [given, b], [b], side=side, uplo=uplo, trans_x=operation, diag=diag)
    triangle = np.nan_to_num(given) + np.eye(5) * (diag == "U")
    triangle = {"N": triangle, "T": triangle.T, "C": adjoint(triangle)}[operation]
    assert_close(triangle @ x if side == "L" else x @ triangle, b)


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=pytest.mark.slow)], indirect=True)
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(device):
    a = random("float32", 3, 5, 5)
    a = a + adjoint(a)
    a[0, 3, 1], a[1, 2, 2] = np.nan, np.inf
    v, w, failures = eigh(device, a)
    s, u, vh, more_failures = svd(device, a, "S")
    for result in (v, w, s, u, vh):
        assert np.isnan(result[:2]).all()
    assert failures.tolist() == more_failures.tolist() == [1, 1, 0]
    assert_close(w[2], np.linalg.eigvalsh(a[2]))
    assert_close(s[2], np.linalg.svdvals(a[2]))
    for result in (*qr(device, a), lu(device, a)[0], eig(device, a)[2]):
        assert np.isfinite(result).all((1, 2)).tolist() == [False, False, True]


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (3, 0), (0, 3)])
def test_empty_matrices(shape):
    a = np.zeros(shape, np.float32)
    for ours, theirs in [(qr("cpu", a), np.linalg.qr(a)), (svd("cpu", a, "A")[1:3], np.linalg.svd(a)[::2])]:
        for own, numpys in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(own, numpys, strict=True)
    assert not lu("cpu", a)[2].any()
    if shape[-1] == shape[-2]:
        assert not eigh("cpu", a)[2].any()
        assert eig("cpu", a)[0].shape == shape[:-1]


def test_a_lower_precision_does_not_reach_the_factors():
    a = random("float32", 8, 8)
    np.testing.assert_array_equal(eigh("cpu", a, precision="f16")[0], eigh("cpu", a)[0])


@pytest.mark.parametrize(
    ("routine", "operands", "settings", "error", "message"),
    [
        ("potrf", [(2, 3)], {"uplo": "L"}, pumice.ModelError, "not square"),
        ("potrf", [(3, 3)], {"uplo": "X"}, pumice.ModelError, "a letter of LU"),
        ("geqrf", [(3,)], {}, pumice.ModelError, "no batch of matrices"),
        ("orgqr", [(3, 2), (3,)], {}, pumice.ModelError, "cannot hold 3 reflectors"),
        ("orgqr", [(2, 3, 2), (3, 2)], {}, pumice.ModelError, "does not suit"),
        ("ggev", [(3, 3)], {}, pumice.UnsupportedError, "lapack_sggev_ffi"),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(routine, operands, settings, error, message):
    arrays = [np.ones(shape, np.float32) for shape in operands]
    with pytest.raises(error, match=message):
        lapack("cpu", routine, arrays, arrays[:1], **settings)
