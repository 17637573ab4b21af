"""Tests for nanodiff, divided into parts that correspond to those of nanodiff.py.

`python -m pytest -k math` runs only the mathematical tests. Instead of `math`, one of the keywords
`schedule`, `decomposition`, `alignment` or `determinism` selects that property. Each runs on a
few fixed examples, or on hundreds of random ones with HYPOTHESIS_PROFILE=thorough.
"""

import math
import os
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nanodiff as nd

# ==== 1. Three methods ============================================================================
# These tests depend only on part 1 of nanodiff.py, so they can be copied with it.

# Add your own sampler here to include it in every sampler test. A row is (sampler, eta, order):
# on any sigma grid, the error must decrease at least as fast as 1 / steps^order.
SAMPLERS = [
    (nd.ancestral, 0, 1),
    (nd.euler, 0, 1),
    (nd.euler, 0.5, 1),
    (nd.heun, 0, 2),
    (nd.heun, 0.5, 2),
    (nd.dpmpp, 0, 2),
    (nd.dpmpp, 1, 2),
    (nd.ipndm, 0, 1),  # converges much faster when adjacent step sizes are similar
]

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, phases=["generate"]
)
settings.register_profile("thorough", max_examples=500, derandomize=False, deadline=None)
settings.load_profile(os.getenv("HYPOTHESIS_PROFILE", "quick"))
fewer_examples = settings(max_examples=settings().max_examples // 5)  # for slow properties
torch.set_num_threads(1)

parametrize = pytest.mark.parametrize
parametrize_samplers = parametrize("sampler, eta, order", SAMPLERS)
parametrize_methods = parametrize("method_name", ["DDPM", "EDM", "Multiscale"])


# ---- Hypothesis strategies and helpers -----------------------------------------------------------

ONE = torch.ones(1, 1, dtype=torch.float64)
seeds = st.integers(0, 2**40)
scales = st.floats(-2, 2).map(lambda power: 10**power)
dims = st.sampled_from([2, 3])
schedule_names = st.sampled_from(["cosine", "linear", "textbook"])
named_schedules = st.builds(nd.betas, schedule_names, st.integers(1, 1000))
arbitrary_betas = st.lists(st.floats(1e-6, 0.9), min_size=1, max_size=12)
schedules = named_schedules | arbitrary_betas.map(
    lambda beta: torch.tensor(beta, dtype=torch.float64)
)
optional_weights = st.just(0.0) | st.floats(0.05, 10)
noise_weight_tuples = st.tuples(optional_weights, optional_weights, st.floats(0.05, 10))


@st.composite
def atom_labels(draw):
    """Generate per-atom (chain, residue) labels: unsorted, with residue IDs reused by chains."""
    atom_label = st.tuples(st.integers(-1, 1), st.integers(7, 9))
    chain, residue = torch.tensor(draw(st.lists(atom_label, min_size=1, max_size=12))).T
    return chain, residue


@st.composite
def lattice_molecules(draw, d):
    """Generate (1, 5, d) lattice coordinates, often coincident, collinear or coplanar."""
    coordinates = draw(st.lists(st.integers(-3, 3), min_size=5 * d, max_size=5 * d))
    return torch.tensor(coordinates, dtype=torch.float64).view(1, 5, d)


@st.composite
def padded_batches(draw):
    """Generate x (3, 9, 3) and its (3, 9) labels, with padding anywhere but in the first slot."""
    generator = torch.Generator().manual_seed(draw(seeds))
    chain, residue, mask = torch.randint(3, (3, 3, 9), generator=generator)
    mask[:, 0] = 1
    x = torch.randn(3, 9, 3, generator=generator, dtype=torch.float64)
    return x, chain - 1, residue + 7, mask > 0


def assert_close(actual, expected, tolerance=1e-5):
    """Assert closeness, with `tolerance` as both the absolute and the relative tolerance."""
    actual = torch.as_tensor(actual, dtype=torch.float64)
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert torch.allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_covariance(x, expected):
    """Assert the atom covariance of x (B, N, d) to 6 standard errors (false alarm rate 1e-8)."""
    samples = x.mT.flatten(0, 1)
    standard_error = float(expected.max()) * math.sqrt(2 / len(samples))
    assert (samples.T @ samples / len(samples) - expected).abs().max() < 6 * standard_error


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def apply_rigid_motion(x, seed):
    """Apply a random rotation and translation to each molecule of x (B, N, d)."""
    B, _, d = x.shape
    matrix = randn(seed + 1, B, d, d)
    rotation = torch.matrix_exp(2 * (matrix - matrix.mT))
    return x @ rotation.to(x) + randn(seed + 2, B, 1, d).to(x)


def reflect(x):
    return torch.cat([-x[..., :1], x[..., 1:]], -1)


class StubNetwork(nn.Module):
    """A stub network that computes `function(x, t)` and records its inputs."""

    def __init__(self, function=lambda x, t: 0 * x):
        super().__init__()
        self.function = function
        self.inputs = []

    def forward(self, x, t, **conditions):
        self.inputs.append((x, t))
        return self.function(x, t, **conditions)


class ConstantRNG:
    """A stub random number generator that returns constants, for worked examples."""

    def __init__(self, eps, normal=0.0, step=0):
        self.randn_like = lambda x: torch.full_like(x, eps)
        self.randn = lambda *shape: torch.full(shape, normal, dtype=torch.float64)
        self.randint = lambda high, shape: torch.full(shape, step)


def create_method(net, method_name):
    """Wrap `net` in the method `method_name`, configured for examples of four atoms."""
    if method_name == "DDPM":
        return nd.DDPM(net, nd.betas("cosine", 100))
    if method_name == "EDM":
        return nd.EDM(net)
    return nd.Multiscale(net, chain=[0, 0, 0, 1], residue=[0, 0, 1, 1])


class MaskedNetwork(nn.Module):
    """A nonlinear network with three outputs, which mixes the atoms that `mask` selects."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(0, 3, 3))

    def forward(self, x, t, mask):
        h = (x @ self.weight + t[:, None, None]).sin()
        h = h + (h * mask[..., None]).sum(1, keepdim=True).cos()
        return h, h.square(), h.flip(2)


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def create_optimal_method(method_name):
    """Create the optimal method for N(0, 0.5^2) data, where EDM's skip term alone is exact."""
    method = create_method(StubNetwork(), method_name)

    def predict_eps(x_t, t):
        alpha_bar = method.alpha_bar[t].view(-1, 1, 1)
        return ((1 - alpha_bar).sqrt() / (0.25 * alpha_bar + 1 - alpha_bar) * x_t).to(x_t)

    if method_name == "DDPM":
        method.net = StubNetwork(predict_eps)
    return method


def create_exact_denoiser(means, std):
    """Return the exact denoiser of an equal-weight mixture of 1-D Gaussians N(mean, std^2)."""
    means = torch.tensor(means, dtype=torch.float64)

    def D(x, sigma):
        posterior = (-((x - means) ** 2) / (2 * (std**2 + sigma**2))).softmax(1)
        mean = posterior @ means[:, None]
        return mean + std**2 / (std**2 + sigma**2) * (x - mean)

    return D


# ---- schedule identities -------------------------------------------------------------------------


@given(schedules)
def test_math_schedule_steps_compose_to_closed_form(beta):
    """Training samples x_t directly, which is valid only if t single steps give the same noise."""
    ddpm = nd.DDPM(None, beta)
    signal = 1.0
    variance = 0.0
    for t, beta_t in enumerate(beta.tolist()):
        signal *= math.sqrt(1 - beta_t)
        variance = variance * (1 - beta_t) + beta_t
        assert math.isclose(signal**2 + variance, 1)
        assert math.isclose(signal**2, ddpm.alpha_bar[t])
        assert math.isclose(math.sqrt(variance) / signal, ddpm.sigmas[t], rel_tol=1e-6)


def test_math_schedules_match_published_values():
    """`textbook` ends at alpha_bar 4e-5, `linear` is its limit, `cosine` has the stated angles."""
    assert_close(nd.DDPM(None).alpha_bar[[0, 999]] / torch.tensor([0.9999, 4.0358e-5]), 1, 1e-4)
    assert_close(nd.betas("linear", 1000) / nd.betas("textbook", 1000), 1, 0.1)
    assert_close((1 - nd.betas("linear", 2)).cumprod(0).log(), [-2.5375, -10.05])
    assert_close(
        (1 - nd.betas("cosine", 2)).cumprod(0) * math.cos(0.008) ** 2, [0.507181, 0.0005], 2e-6
    )


@given(st.sampled_from(["cosine", "linear"]), st.integers(1, 10_000))
def test_math_schedules_end_near_zero_signal(name, T):
    """Sampling starts from pure noise, so the final alpha_bar must be close to 0."""
    assert (1 - nd.betas(name, T)).prod() < 1e-3


@given(schedules, st.integers(1, 200))
def test_math_schedule_subsampling_gives_decreasing_trained_sigmas(beta, steps):
    """A DDPM is trained only on its own sigmas. With steps = T, the grid contains all of them."""
    ddpm = nd.DDPM(None, beta)
    trained_sigmas = [*ddpm.sigmas.flip(0).tolist(), 0]
    sigmas = ddpm.get_sigmas(min(steps, ddpm.T))
    assert len(sigmas) == min(steps, ddpm.T) + 1
    assert sigmas == sorted(set(sigmas) & set(trained_sigmas), reverse=True)
    assert (sigmas[0], sigmas[-1]) == (trained_sigmas[0], 0)
    assert ddpm.get_sigmas(ddpm.T) == trained_sigmas


@given(st.integers(2, 6))
def test_math_schedule_with_few_steps_is_uniform_in_log_sigma(steps):
    """Samplers extrapolate across steps, so no step may be much longer than the others."""
    sigmas = torch.tensor(nd.DDPM(None).get_sigmas(steps)[:-1])  # sigma ranges from 157.4 to 0.01
    assert_close(sigmas.log().diff(), math.log(0.01 / 157.4) / steps, 0.02)


@given(st.integers(3, 40), scales, st.floats(2, 1e4))
def test_math_schedule_of_edm_is_uniform_in_seventh_root(steps, sigma_min, ratio):
    """Check eq. 5 of EDM, including both endpoints."""
    *sigmas, final_sigma = nd.karras_grid(steps, sigma_min, sigma_min * ratio)
    assert_close([sigmas[0] / sigma_min / ratio, sigmas[-1] / sigma_min, final_sigma], [1, 1, 0])
    assert_close((torch.tensor(sigmas) ** (1 / 7)).diff(n=2), torch.zeros(steps - 2))


@given(scales)
def test_math_schedule_of_edm_scales_with_sigma_data_unless_overridden(sigma_data):
    """Default sigmas scale with the data's units. An explicitly set sigma is used unchanged."""

    class LowNoiseEDM(nd.EDM):
        sigma_max = 3

    edm = nd.EDM(None, sigma_data)
    sigmas = torch.tensor([*edm.get_sigmas(2)[:2], math.exp(edm.P_mean)])
    assert_close(sigmas * 0.5 / sigma_data, [80, 0.002, math.exp(-1.2)])
    overridden = LowNoiseEDM(None, sigma_data)
    overridden.sigma_min = 0.1
    assert_close(overridden.get_sigmas(2), [3, 0.1, 0])


@given(scales, scales)
def test_math_schedule_of_edm_follows_later_changes_of_sigma_data(old, new):
    edm = nd.EDM(None, old, sigma_min=0.01, P_std=2)
    edm.load_state_dict(edm.state_dict())  # this reads every noise level
    edm.sigma_data = new
    assert_close(edm.get_sigmas(2), [160 * new, 0.01, 0])
    assert_close([edm.P_mean, edm.P_std], [math.log(2 * new) - 1.2, 2])


@parametrize(
    "method_class, saved, other",
    [
        (nd.DDPM, dict(beta=nd.betas("cosine", 7)), {}),
        (nd.EDM, dict(sigma_data=1.37, sigma_max=9.1, P_std=0.7), dict(sigma_min=0.3)),
        (nd.Multiscale, dict(weights=(1, 4, 4), level_weights=(2, 1, 5), augment=True), {}),
        (nd.Multiscale, dict(sigma_data=1.37, aligned=True), dict(augment=True)),
    ],
)
def test_math_schedule_is_restored_by_load_state_dict_without_rounding(method_class, saved, other):
    labels = dict(chain=[0, 0, 1, 1], residue=[0, 1, 0, 0]) if method_class is nd.Multiscale else {}
    net = StubNetwork(lambda x, t: x.sin())
    source, loaded = (method_class(net, **labels, **options) for options in (saved, other))

    def compute_outputs(method):
        x = method.sample((2, 4, 3), generator=create_generator(0))
        return x.tolist(), method(x, generator=create_generator(0)).item()

    expected = compute_outputs(source)
    assert compute_outputs(loaded) != expected
    rounded = source.sample((2, 4, 3), 3, generator=create_generator(0))
    state = source.bfloat16().state_dict()
    assert all(isinstance(value, torch.Tensor) for value in state.values())  # for safetensors
    loaded.load_state_dict(state)
    assert compute_outputs(loaded) == expected
    loaded.steps = 3
    loaded.load_state_dict({name: value.half() for name, value in state.items()})
    assert loaded.steps == 3
    assert_close(loaded.sample((2, 4, 3), generator=create_generator(0)), rounded, 0.05)


# ---- noise variance decomposition ----------------------------------------------------------------


def compute_expected_covariance(chain, residue, noise_weights):
    """For each atom pair, sum the normalized `noise_weights` of the levels that they share."""
    same_chain = chain[:, None] == chain
    same_residue = same_chain & (residue[:, None] == residue)
    return (
        noise_weights[0] * same_chain
        + noise_weights[1] * same_residue
        + noise_weights[2] * torch.eye(len(chain))
    ) / sum(noise_weights)


@given(atom_labels(), seeds)
def test_math_decomposition_into_levels_is_complete_and_orthogonal(labels, seed):
    """The components sum to x and are orthogonal, so their mean squares sum to that of x."""
    chain, residue = labels
    levels = nd.Levels(chain, residue)
    x = randn(seed, 2, len(chain), 3)
    components = levels.decompose(x)
    assert_close(components.sum(0), x)
    assert_close(
        components.flatten(1) @ components.flatten(1).T / x.numel(),
        levels.compute_mean_squares(x).mean(0).diag(),
    )
    in_first_chain = chain == chain[0]
    assert_close(components[0, :, 0], x[:, in_first_chain].mean(1))
    assert_close(
        components[:2, :, 0].sum(0), x[:, in_first_chain & (residue == residue[0])].mean(1)
    )


@given(atom_labels(), noise_weight_tuples, seeds)
def test_math_decomposition_of_noise_matches_noise_weights(labels, noise_weights, seed):
    """The covariance of two atoms is the weight of their shared levels, and each variance is 1."""
    torch.manual_seed(seed)
    eps = nd.Multiscale(None, *labels, noise_weights).noise(torch.zeros(5000, len(labels[0]), 3))
    assert_covariance(eps, compute_expected_covariance(*labels, noise_weights))


@parametrize_samplers
@given(atom_labels(), noise_weight_tuples, seeds)
@fewer_examples
def test_math_decomposition_matches_in_training_and_sampling(
    sampler, eta, order, labels, noise_weights, seed
):
    """With a zero network output, the sample covariance depends only on the method's noise."""
    torch.manual_seed(seed)
    method = nd.Multiscale(StubNetwork(), *labels, noise_weights)
    samples = method.sample((600, len(labels[0]), 3), 12, sampler, eta)
    method.P_std = 0
    method.loss(0 * samples)
    training_input, _ = method.net.inputs[-1]
    for x in samples, training_input:
        assert_covariance(
            x / x.square().mean().sqrt(), compute_expected_covariance(*labels, noise_weights)
        )


@given(atom_labels(), seeds, noise_weight_tuples)
def test_math_decomposition_gives_each_level_its_own_output_and_loss_weight(
    labels, seed, level_weights
):
    """Each of the three outputs affects only its level, and the loss weights errors by level."""
    outputs = randn(seed, 3, 2, len(labels[0]), 3)
    net = StubNetwork(lambda x, t: outputs.unbind())
    method = nd.Multiscale(net, *labels, level_weights=level_weights)
    method.rng = ConstantRNG(eps=0)
    components = [method.levels.decompose(outputs[level])[level] for level in range(3)]
    expected = sum(
        weight * component.square().mean() for weight, component in zip(level_weights, components)
    )
    assert_close(method.loss(0 * outputs[0]), expected)  # x = eps = 0, so the error is the output


@given(padded_batches(), noise_weight_tuples, st.sampled_from(["", "augment", "aligned"]), seeds)
def test_math_decomposition_gives_each_padded_example_its_own_covariance(
    batch, noise_weights, option, seed
):
    """`augment` and `aligned` center the noise over an example's own atoms."""
    x, chain, residue, mask = (tensor.repeat_interleave(2000, 0) for tensor in batch)
    method = nd.Multiscale(None, weights=noise_weights, **{option: True} if option else {})
    levels = nd.Levels(chain, residue, mask)
    eps = method.noise(x, levels=levels, generator=create_generator(seed))
    assert not eps[~mask].any()
    for i in 0, 2000, 4000:
        expected = compute_expected_covariance(
            chain[i, mask[i]], residue[i, mask[i]], noise_weights
        )
        if option:
            expected = nd.centre(nd.centre(expected.double()).T)
        assert_covariance(eps[i : i + 2000, mask[i]], expected)


@given(padded_batches(), st.booleans(), seeds)
def test_math_decomposition_of_padded_batch_equals_its_examples_one_by_one(batch, aligned, seed):
    x, chain, residue, mask = batch
    method = nd.Multiscale(MaskedNetwork(), aligned=aligned)
    levels = nd.Levels(chain, residue, mask)
    sigma = randn(seed, 3).exp()
    eps = method.noise(x, levels=levels, generator=create_generator(seed))
    losses = method(x, sigma=sigma, noise=eps, reduction="none", levels=levels, mask=mask)
    denoised = method.denoise(x, sigma, levels=levels, mask=mask)
    assert_close(method(x, sigma=sigma, noise=eps, levels=levels, mask=mask), losses.mean())
    counts = []
    for i, atoms in enumerate(mask):
        alone = nd.Multiscale(method.net, chain[i, atoms], residue[i, atoms], aligned=aligned)
        x_i, eps_i, mask_i = (tensor[None, i, atoms] for tensor in (x, eps, mask))
        assert_close(alone(x_i, sigma=sigma[i], noise=eps_i, mask=mask_i), losses[i])
        assert_close(alone.denoise(x_i, sigma[i], mask=mask_i), denoised[i, atoms])
        counts.append(alone.levels.counts)
    assert levels.counts == (*torch.tensor(counts).amax(0)[:2].tolist(), 9)


@given(padded_batches(), st.booleans(), st.booleans(), seeds)
def test_math_decomposition_ignores_contents_of_padding(batch, augment, aligned, seed):
    """Neither NaN nor other labels in the padding change a loss, a gradient or a sample."""
    x, chain, residue, mask = batch
    method = nd.Multiscale(MaskedNetwork(), augment=augment, aligned=aligned)

    def compute_outputs(value, label):
        def fill_padding(x):
            return x.where(mask[..., None], value)

        levels = nd.Levels(chain.where(mask, label), residue.where(mask, label), mask)
        options = dict(levels=levels, mask=mask, generator=create_generator(seed))
        loss = method(fill_padding(x), noise=fill_padding(x.flip(0)), **options)
        (gradient,) = torch.autograd.grad(loss, method.net.weight)
        samples = method.sample(x.shape, 3, nd.dpmpp, 1, **options)
        assert not samples[~mask].any()
        custom = method.sample(x.shape, 2, denoiser=lambda x, _, mask: fill_padding(x), **options)
        return loss.item(), gradient.tolist(), samples.tolist(), custom.tolist()

    assert compute_outputs(math.nan, -5) == compute_outputs(0.0, 0)
    method.cost = lambda error: error[~mask].abs().sum()  # a custom cost sees no error in padding
    assert method.loss(x, 0.01, levels=nd.Levels(chain, residue, mask), mask=mask) == 0


def test_math_decomposition_with_shared_labels_keeps_its_order_of_random_draws():
    """The samples of saved models depend on this order: chains, residues, and then atoms."""
    method = nd.Multiscale(None, [5, 2, 5], [1, 1, 0], weights=(1, 4, 4))
    z = torch.randn(2, 2 + 3 + 3, 3, generator=create_generator(0))
    eps = method.noise(torch.zeros(2, 3, 3), generator=create_generator(0))
    assert_close(3 * eps, z[:, [1, 0, 1]] + 2 * z[:, [4, 2, 3]] + 2 * z[:, 5:])
    method.weights = 0, 0, 4
    eps = method.noise(torch.zeros(2, 3, 3), generator=create_generator(0))
    assert_close(eps, torch.randn(2, 3, 3, generator=create_generator(0)))


# ---- alignment invariance ------------------------------------------------------------------------


def compute_aligned_loss(denoised, x):
    """Return the method's own aligned loss for a given denoiser output, at c_out = 1."""
    labels = [0, 0, 0, 1, 1], [0, 0, 1, 0, 0]
    method = nd.Multiscale(None, *labels, level_weights=(1, 1, 1), sigma_data=2**0.5, aligned=True)
    method.denoise = lambda noisy, sigma: denoised
    return method.loss(x, sigma=2**0.5)


@given(dims.flatmap(lattice_molecules), scales, seeds)
def test_math_alignment_inverts_any_rigid_motion(x, scale, seed):
    """This holds even if the motion is not unique, as for coincident or collinear atoms."""
    target = apply_rigid_motion(scale * x, seed)
    assert_close(nd.kabsch(scale * x, target), target)


@given(lattice_molecules(3), lattice_molecules(3), seeds)
def test_math_alignment_loss_is_pose_invariant_minimal_and_differentiable(denoised, x, seed):
    """The loss is invariant to rigid motion of either input, minimal, and has finite gradients."""
    loss = compute_aligned_loss(denoised.requires_grad_(), x)
    assert_close(
        compute_aligned_loss(apply_rigid_motion(denoised, seed), apply_rigid_motion(x, seed + 9)),
        loss,
    )
    assert (
        loss
        <= (nd.centre(denoised) - nd.centre(apply_rigid_motion(x, seed))).square().mean() + 1e-9
    )
    assert torch.autograd.grad(loss, denoised)[0].isfinite().all()


@given(dims.flatmap(lattice_molecules))
def test_math_alignment_preserves_chirality(x):
    """A mirror image is a different molecule, so `kabsch` must preserve signed volumes."""

    def compute_signed_volume(atoms):
        return (atoms[:, 1 : x.shape[2] + 1] - atoms[:, :1]).det()

    assert_close(compute_signed_volume(nd.kabsch(x, reflect(x))), compute_signed_volume(x))


@given(seeds, st.lists(st.integers(0, 3), min_size=2, max_size=2))
def test_math_alignment_weights_count_as_repeated_atoms(seed, extra_counts):
    """So an atom of weight 0 is absent, even if it is NaN."""
    counts = torch.tensor([1, 2, 1, 0, *extra_counts])
    x, onto = randn(seed, 2, 1, 6, 3).where(counts[:, None] > 0, math.nan)
    repeat = partial(torch.repeat_interleave, repeats=counts, dim=1)
    assert_close(repeat(nd.centre(x, weights=counts[None])), nd.centre(repeat(x)))
    aligned = nd.kabsch(x, onto, weights=counts[None])
    assert_close(repeat(aligned), nd.kabsch(repeat(x), repeat(onto)))


@parametrize("dtype", [torch.float16, torch.bfloat16])
def test_math_alignment_is_rigid_under_autocast(dtype):
    x, onto = 100 * randn(0, 2, 4, 50, 3).float()
    with torch.autocast("cpu", dtype):
        aligned = nd.kabsch(x, onto.to(dtype))
    assert_close(aligned.diff(dim=1).norm(dim=2), x.diff(dim=1).norm(dim=2))


@given(seeds, dims)
@fewer_examples
def test_math_alignment_by_augment_trains_on_centered_uniform_rotations(seed, d):
    """The examples are the unit vectors and their negatives, so the inputs show the rotations."""
    x = (torch.cat([torch.eye(d), -torch.eye(d)]) + 5).expand(4000, -1, -1)
    net = StubNetwork()
    method = nd.Multiscale(net, [0] * 2 * d, range(2 * d), sigma_data=0.6, augment=True)
    method(x, sigma=0.8, noise=0 * x, generator=create_generator(seed))  # so c_in = 1
    rotation = net.inputs[0][0][:, :d]
    assert_close(rotation @ rotation.mT, torch.eye(d))
    assert_close(rotation.det(), 1)
    assert_close(rotation.mean(0), 0, 0.06)


@given(seeds, st.booleans(), st.booleans())
def test_math_alignment_options_apply_to_custom_denoiser_in_sampling(seed, augment, aligned):
    """`augment` rotates D's input and undoes that, and `aligned` undoes any motion of D's own."""
    method = nd.Multiscale(None, [0, 0, 1, 1], range(4), augment=augment, aligned=aligned)
    denoiser = StubNetwork(lambda x, sigma, y: apply_rigid_motion(x, seed) if aligned else y * x)
    states = []

    def sampler(D, x, *_):
        states.append(x)
        yield D(x, 1.0)

    torch.manual_seed(seed)
    output = method.sample((2, 4, 3), sampler=sampler, denoiser=denoiser, y=2)
    assert_close(output, states[0] if aligned else 2 * states[0], 1e-3)
    assert torch.equal(denoiser.inputs[0][0], states[0]) != augment


# ---- sampler determinism -------------------------------------------------------------------------


@parametrize_methods
@given(seeds)
@fewer_examples
def test_math_determinism_under_generator_is_bitwise_and_has_no_side_effects(method_name, seed):
    method = create_method(StubNetwork(lambda x, t: x.sin()), method_name)
    method.augment = True
    options = {}
    if method_name == "Multiscale":
        options["levels"] = nd.Levels(torch.arange(4), torch.arange(4))

    def compute_outputs(generator):
        x = method.sample((2, 4, 3), 3, nd.dpmpp, 1, generator=generator, **options)
        return x.tolist(), method(x, generator=generator, **options).item()

    def get_state():
        return torch.get_rng_state().tolist(), dict(vars(method)), list(method.modules())

    torch.manual_seed(seed)
    expected = compute_outputs(None)
    state = get_state()
    assert compute_outputs(create_generator(seed)) == expected
    assert compute_outputs(create_generator(seed + 1)) != expected
    assert get_state() == state


@parametrize_methods
@parametrize_samplers
@given(seeds, st.integers(1, 4))
@fewer_examples
def test_math_determinism_under_torch_manual_seed_is_bitwise(
    method_name, sampler, eta, order, seed, steps
):
    """The same seed reproduces the samples and the loss exactly, and another seed changes them."""
    method = create_method(StubNetwork(lambda x, t: x.sin()), method_name)

    def compute_outputs(seed):
        torch.manual_seed(seed)
        x = method.sample((2, 4, 3), steps, sampler, eta)
        return x.tolist(), method.loss(x).item()

    assert compute_outputs(seed) == compute_outputs(seed)
    assert compute_outputs(seed) != compute_outputs(seed + 1)


@parametrize("sampler", [nd.euler, nd.heun, nd.dpmpp, nd.ipndm])
@given(st.floats(-5, 5), st.floats(0.5, 3), st.booleans())
@fewer_examples
def test_math_determinism_at_zero_eta_follows_probability_flow(sampler, mean, std, ascending):
    """The sampler draws no noise and preserves the quantile of x, for either order of `sigmas`."""
    sigmas = sorted(nd.karras_grid(300, 0.5, 10)[:-1], reverse=not ascending)
    x = nd.last(sampler(create_exact_denoiser([mean], std), mean + ONE, sigmas, noise=None))
    assert_close(x - mean, math.hypot(std, sigmas[-1]) / math.hypot(std, sigmas[0]), 0.01)


# ---- sampler output distributions ----------------------------------------------------------------


def compute_final_std(sampler, eta, std, sigmas):
    """Return the exact std of the sampler's output for data N(0, std^2).

    A sample is linear in the noise draws, so unit vectors as draws give its coefficients.
    """
    unit_vectors = iter(torch.eye(len(sigmas) + 1, dtype=torch.float64)[..., None])
    x_initial = math.hypot(std, sigmas[0]) * next(unit_vectors)
    return nd.last(
        sampler(
            create_exact_denoiser([0], std), x_initial, sigmas, lambda x: next(unit_vectors), eta
        )
    ).norm()


@parametrize_samplers
@given(st.floats(0.5, 2), st.floats(0.2, 0.8))
@fewer_examples
def test_math_samplers_converge_at_their_order_on_nonuniform_grids(
    sampler, eta, order, std, step_fraction
):
    """Long and short steps alternate, which breaks a formula that assumes uniform steps."""

    def compute_error(pair_count):
        positions = (
            torch.tensor([step_fraction, 1 - step_fraction], dtype=torch.float64)
            .repeat(pair_count)
            .cumsum(0)
        )
        sigmas = [2.0, *(2 * 0.05 ** (positions / pair_count)).tolist()]
        return abs(compute_final_std(sampler, eta, std, sigmas) / math.hypot(std, 0.1) - 1)

    for pair_count in 25, 100:
        assert compute_error(pair_count) < 5 / pair_count**order  # 5 is a safety factor


@parametrize_methods
@parametrize_samplers
@parametrize("steps", [10, 20])
def test_math_every_sampler_and_method_is_accurate_at_few_steps(
    method_name, sampler, eta, order, steps
):
    """Each method's default sigma grid must be fine enough at both ends for every sampler."""
    method = create_optimal_method(method_name)
    torch.manual_seed(0)
    x = method.sample((2000, 4, 3), steps, sampler, eta)
    assert abs(x.std() / 0.5 - 1) < (8 / steps) ** order  # the standard error is much smaller


@parametrize_samplers
def test_math_samplers_recover_mixture_weights_and_std(sampler, eta, order):
    """Three narrow, well-separated clusters make the denoiser strongly nonlinear."""
    torch.manual_seed(0)
    n = 3000
    means = torch.tensor([-3.0, 0, 8])
    x_initial = means.repeat(n // 3)[:, None] + math.hypot(0.5, 40) * randn(1, n, 1)
    sigmas = nd.karras_grid(200, 0.01, 40)
    D = create_exact_denoiser(means.tolist(), 0.5)
    states = list(sampler(D, x_initial, sigmas, torch.randn_like, eta))
    offset, cluster = (states[-1] - means).abs().min(1)
    assert len(states) == 200
    assert (cluster.bincount() - n / 3).abs().max() < 4 * math.sqrt(n * 2 / 9)
    assert_close(offset.square().mean().sqrt() / 0.5, 1, 4 / math.sqrt(2 * n))


# ---- worked examples of the papers' formulas -----------------------------------------------------


def test_math_ddpm_matches_worked_example():
    """The betas 0.2 and 0.55 make alpha_bar 0.36, so x_t = 0.6 x + 0.8 eps at the second step."""
    ddpm = nd.DDPM(StubNetwork(lambda x, t: 3 * x + t), torch.tensor([0.2, 0.55]))
    ddpm.rng = ConstantRNG(eps=0.5, step=1)
    assert_close(ddpm.loss(2 * ONE), (3 * (0.6 * 2 + 0.8 * 0.5) + 1 - 0.5) ** 2)
    x_1 = (0.5 - 0.55 / 0.8 * (3 * 0.5 + 1)) / 0.45**0.5 + 0.55**0.5 * 0.5  # algorithm 2
    x_0 = (x_1 - 0.2 / 0.2**0.5 * 3 * x_1) / 0.8**0.5
    assert_close(ddpm.sample((1, 1), eta=1), x_0)


def test_math_edm_matches_worked_example():
    """At sigma = 1 and sigma_data = 0.75, table 1 gives c_skip 0.36, c_out 0.6 and c_in 0.8."""
    edm = nd.EDM(StubNetwork(lambda x, t: 2 * x), 0.75)
    edm.P_mean = -1.2
    edm.rng = ConstantRNG(eps=0.5, normal=1)  # so ln(sigma) = -1.2 + 1.2
    denoised = 0.36 * 2.5 + 0.6 * 2 * 0.8 * 2.5
    assert_close(edm.loss(2 * ONE), (denoised - 2) ** 2 / 0.6**2)
    edm.rng = ConstantRNG(eps=0.5, normal=-1)
    edm.loss(2 * ONE)
    sigma = math.exp(-2.4)
    assert_close(edm.net.inputs[-1], [(2 + sigma * 0.5) / math.hypot(sigma, 0.75), -2.4 / 4])


@given(st.floats(0, 1), st.floats(-3, 3), st.floats(-3, 3))
def test_math_euler_with_eta_is_ddim(eta, x_0, x_t):
    """Eqs. 12 and 16 of DDIM, from alpha_bar = 0.2 (sigma = 2) to 0.8 (sigma = 0.5)."""
    eps = (x_t - 0.2**0.5 * x_0) / 0.8**0.5
    std = eta * math.sqrt(0.2 / 0.8 * (1 - 0.2 / 0.8))
    expected = 0.8**0.5 * x_0 + math.sqrt(0.2 - std**2) * eps + std * 3
    x = next(nd.euler(lambda x, sigma: x_0, x_t / 0.2**0.5, [2, 0.5], lambda x: 3, eta))
    assert_close(x * 0.8**0.5, expected)


@parametrize("sigma_next, eta, sigma_hat", [(0.25, 1, 2**0.5), (0.64, 0.5, 1.25)])
def test_math_heun_churn_matches_worked_example(sigma_next, eta, sigma_hat):
    """With D = 0 a step only rescales x. Churn raises sigma by eta steps, at most by sqrt(2)."""
    first, second = nd.heun(lambda x, sigma: 0, 4 * ONE, [2, 1, sigma_next], torch.ones_like, eta)
    assert_close(first, 2)  # churn cannot raise sigma above sigmas[0]
    assert_close(second, (2 + math.sqrt(sigma_hat**2 - 1)) * sigma_next / sigma_hat)


@parametrize("steps, history_length", [(15, 3), (16, 4)])
def test_math_ipndm_keeps_fewer_derivatives_at_few_steps(steps, history_length):
    """The derivative is nonzero at one sigma, so x changes while it remains in the history."""
    states = nd.ipndm(lambda x, sigma: x - float(sigma == 10), ONE, list(range(steps, -1, -1)))
    assert torch.cat(list(states)).diff(dim=0).count_nonzero() == history_length


@parametrize("steps, degree", [(15, 2), (16, 3)])
def test_math_ipndm_is_exact_for_polynomial_derivatives(steps, degree):
    """On a uniform grid, k derivatives determine a polynomial of degree k - 1 and its integral."""
    sigmas = list(range(steps, -1, -1))
    states = list(nd.ipndm(lambda x, sigma: x - sigma * sigma**degree, ONE, sigmas))
    for (sigma, x), (sigma_next, x_next) in pairwise(zip(sigmas[degree:], states[degree - 1 :])):
        assert_close(
            x_next - x, (sigma_next ** (degree + 1) - sigma ** (degree + 1)) / (degree + 1)
        )


# ---- custom networks -----------------------------------------------------------------------------


@parametrize_methods
def test_math_methods_forward_conditions_and_accept_per_example_sigma(method_name):
    """A keyword such as y=labels is passed to the network, or to `denoiser` if one is given."""
    x, y = torch.linspace(-1, 1, 72).view(2, 3, 4, 3)
    net = StubNetwork(lambda x, t, y: x.sin() * t.view(-1, 1, 1).cos() + y)
    method = create_method(net, method_name)
    sigmas = method.get_sigmas(3)[:3]
    per_example = [method.denoise(x, sigma, y=y)[i] for i, sigma in enumerate(sigmas)]
    assert_close(method.denoise(x, torch.tensor(sigmas), y=y), torch.stack(per_example))
    assert method.loss(x, y=y + 99) > 1000
    assert_close(method.sample(x.shape, 4, denoiser=lambda x, sigma, y: y, y=y), y)


@parametrize_methods
@parametrize("dtype", [torch.float16, torch.bfloat16])
def test_math_half_precision_network_gives_same_samples(method_name, dtype):
    """Only the network may use 16 bits: small updates to the sampler state would round to 0."""

    def generate_samples():
        torch.manual_seed(0)
        return method.sample((50, 4, 3), 100, nd.euler)

    method = create_optimal_method(method_name)
    method.net.weight = nn.Parameter(torch.ones(1))
    expected = generate_samples()
    method.to(dtype)
    assert (generate_samples() - expected).std() < 0.05 * expected.std()
    assert method.net.inputs[-1][0].dtype == dtype
    mlp = nd.MLP(12, nd.Sinusoids(5, 0.01, 0.3), width=8, depth=1).to(dtype)
    create_method(mlp, method_name).loss(expected.to(dtype)).backward()
    assert mlp.head.weight.grad.norm() > 0


def test_math_loss_takes_noise_and_its_level_and_returns_one_value_per_example():
    """These are the worked examples above, and a second example that is 0."""
    x = torch.tensor([[2.0], [0]])
    edm = nd.EDM(StubNetwork(lambda x, t: 2 * x), 0.75)
    losses = edm(x, sigma=torch.tensor([1, 9]), noise=x / 4, reduction="none")
    assert_close(losses, [(0.36 * 2.5 + 0.6 * 2 * 0.8 * 2.5 - 2) ** 2 / 0.6**2, 0])
    ddpm = nd.DDPM(StubNetwork(lambda x, t: 3 * x + t[:, None]), torch.tensor([0.2, 0.55]))
    losses = ddpm(x, t=torch.tensor([1, 0]), noise=x / 4, reduction="none")
    assert_close(losses, [(3 * 1.6 + 1 - 0.5) ** 2, 0])
    assert_close(ddpm(x, t=1, noise=x / 4), (losses[0] + 1) / 2)


def test_math_network_with_float32_first_parameter_and_bfloat16_layers_works():
    net = StubNetwork(lambda x, t: net.layers(net.gain * x))
    net.gain = nn.Parameter(torch.ones(2))
    net.layers = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2))
    edm = nd.EDM(net)
    expected = edm.sample((50, 2), generator=create_generator(0))
    net.layers.bfloat16()
    assert_close(edm.sample((50, 2), generator=create_generator(0)), expected, 0.05)


class CustomLossEDM(nd.EDM):
    def loss(self, x, **conditions):
        return self.denoise(x, 1.0, **conditions).sum()


class CustomCostEDM(nd.EDM):
    def cost(self, error):
        return error.abs().mean()


@parametrize(
    "invalid_call, message",
    [
        (lambda net: nd.EDM(net)(ONE, t=1), "t="),
        (lambda net: nd.EDM(net)(ONE, levels=1), "levels="),
        (lambda net: nd.EDM(net).denoise(ONE, 1.0, noise=ONE), "noise="),
        (lambda net: nd.EDM(net).sample((1, 1), denoiser=net, reduction="none"), "reduction="),
        (lambda net: nd.DDPM(net)(ONE, sigma=1), "sigma="),
        (lambda net: CustomLossEDM(net)(ONE, generator=torch.Generator()), "generator="),
        (lambda net: CustomCostEDM(net)(ONE, reduction="none"), "would skip cost"),
        (lambda net: nd.EDM(net, sigma_maximum=3), "sigma_maximum"),
        (lambda net: nd.EDM(net)(ONE.long()), "floating point, got torch.int64"),
        (lambda net: nd.DDPM(net)(ONE.byte()), "floating point, got torch.uint8"),
        (lambda net: nd.Multiscale(net, [0], [0], augment=True)(ONE[None].int()), "floating"),
    ],
)
def test_math_unusable_keywords_and_integer_data_raise_type_error(invalid_call, message):
    """A network with **kwargs would otherwise ignore these keywords silently."""
    with pytest.raises(TypeError, match=message):
        invalid_call(StubNetwork(lambda x, t, **kwargs: x))


def test_math_sample_uses_eval_mode_and_restores_module_modes():
    """In training mode, dropout would add noise and sampling would update batch statistics."""
    net = StubNetwork(lambda x, t: net.layers(x))
    net.layers = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    edm = nd.EDM(net)
    assert not edm.sample((9, 2)).requires_grad
    assert len(net.inputs) == 35  # the paper's 18 Heun steps
    with pytest.raises(RuntimeError):
        edm.sample((9, 3))
    assert net.layers[0].num_batches_tracked == 0
    assert [layer.training for layer in (edm, *net.layers)] == [True, True, False]


@parametrize(
    "invalid_call, message",
    [
        (lambda: nd.EDM(StubNetwork(lambda x, t: x[:, :1])).sample((9, 2)), r"shape \[9, 1\]"),
        (lambda: nd.DDPM(StubNetwork(lambda x, t: t)).loss(ONE), r"shape \[1\]"),
        (lambda: nd.Multiscale(lambda x, t: (x[0], x, x), [0], [0]).loss(ONE[None]), "shape"),
        (lambda: nd.Multiscale(None, [0], [0], weights=(1, 1)), "weights must be 3"),
        (lambda: nd.Multiscale(None, [0], [0], weights=(0, 0, 0)), "not all 0"),
        (
            lambda: nd.Multiscale(None, [0], [0], level_weights=(-1, 1, 1)),
            "level_weights must be 3 non-negative",
        ),
        (lambda: nd.DDPM(None, torch.linspace(0, 0.02, 9)), "beta must be in .* got 0 to 0.02"),
        (lambda: nd.DDPM(None, torch.tensor([0.5, 1])), "got 0.5 to 1"),
        (lambda: nd.EDM(StubNetwork()).sample((9, 2), steps=0), "steps must be at least 1"),
        (lambda: nd.DDPM(StubNetwork()).sample((9, 2), steps=1001), "at most T = 1000, got 1001"),
        (lambda: nd.betas("typo", 10), "got 'typo'"),
        (lambda: nd.EDM(StubNetwork()).sample((9, 2), sampler=nd.ipndm, eta=1), "eta must be 0"),
        (lambda: nd.EDM(StubNetwork()).sample((9, 2), sampler=nd.euler, eta=2), "from 0 to 1"),
        (lambda: nd.EDM(StubNetwork()).loss(ONE, reduction="sum"), "got 'sum'"),
        (lambda: nd.Multiscale(None).loss(ONE[None]), r"levels \[0\] do not fit"),
        (lambda: nd.Multiscale(None, [0, 0], [0, 1]).sample((2, 1, 3)), "do not fit"),
        (lambda: nd.Multiscale(None, [0, 0], [0, 1]).loss(torch.ones(2, 2)), "do not fit"),
        (lambda: nd.Levels(torch.ones(2, 3), torch.ones(2)), "labels must be"),
        (lambda: nd.Levels(ONE, ONE, mask=0 * ONE), "an atom in each"),
    ],
)
def test_math_invalid_arguments_raise_value_error(invalid_call, message):
    """Without validation, most of these calls would silently produce wrong samples."""
    with pytest.raises(ValueError, match=message):
        invalid_call()


# ==== 2. The rest of nanodiff.py ==================================================================
# Tests on real files require NANODIFF_DATA to name their directory, tests of the demo page require
# a browser, and the test of a pretrained network requires NANODIFF_DOWNLOAD=1.

import copy
import gc
import gzip
import hashlib
import http.client
import io
import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import numpy as np
from hypothesis import assume
from numpy.random import default_rng
from torch.nn.utils import parameters_to_vector

ROOT_DIRECTORY = Path(__file__).parent


@st.composite
def topologies(draw):
    """Generate 1 to 3 linearly bonded chains with varying residue counts and residue sizes."""
    residue_sizes = st.lists(st.integers(1, 5), min_size=3, max_size=4)
    chains = draw(st.lists(residue_sizes, min_size=1, max_size=3))
    atom_counts = torch.tensor([n for chain in chains for n in chain])
    chain = torch.repeat_interleave(torch.tensor([sum(chain) for chain in chains]))
    bond_starts = (chain[1:] == chain[:-1]).nonzero()
    return nd.Topology(
        chain, torch.repeat_interleave(atom_counts), torch.cat([bond_starts, bond_starts + 1], 1)
    )


def randomize_parameters(module):
    """Randomize and freeze the parameters, because a newly initialized network outputs 0."""
    for i, parameter in enumerate(module.parameters()):
        parameter.data = 0.1 * randn(i, *parameter.shape).float()
    return module.requires_grad_(False)


def seed_method(method, seed):
    return nd.seeded(method, nd.Seeded(seed))


def create_gaussian_molecules(topology, seed, n=3000):
    """Sample `n` centered molecules from an anisotropic Gaussian."""
    atom_count = len(topology.residue)
    covariance_factor = torch.linalg.qr(randn(seed + 1, atom_count, atom_count))[
        0
    ] * torch.logspace(-0.7, 0.7, atom_count)
    return nd.centre(
        nd.project_features(randn(seed, n, atom_count, 3), covariance_factor.T)
    ).float()


def create_pca_edm(net, x, covariance):
    preconditioner = nd.PCAPreconditioner(**nd.fit_whitened_pca(x, covariance.double()))
    return nd.PCAEDM(net, preconditioner, (0.01, 2 * float(preconditioner.std.max()), 0, 1))


def create_pca_multiscale(net, x, topology, noise_weights, **options):
    edm = create_pca_edm(net, x, nd.compute_noise_covariance(topology, noise_weights))
    sigmas = edm.sigma_min, edm.sigma_max, edm.P_mean, edm.P_std
    labels = dict(chain=topology.chain, residue=topology.residue)
    return nd.PCAMultiscale(net, edm.pca, sigmas, **labels, weights=noise_weights, **options)


def compute_covariance(x):
    """Return the (N, N) atom covariance of x (B, N, d), averaged over the batch and the axes."""
    return torch.einsum("bnd,bmd->nm", x, x) / x[:, 0].numel()


def create_random_walks(n=300, bead_count=6, d=2):
    steps = default_rng(0).normal(size=(n, bead_count, d))
    return (steps / np.linalg.norm(steps, axis=2, keepdims=True)).cumsum(1)


@cache
def train_small_model(name, **options):
    """Train a tiny model once per session.

    The result is shared between tests: copy it before mutating it, and call this function before
    patching anything that training uses.
    """
    data = {"walks": create_random_walks(), "walks3": create_random_walks(d=3)}.get(name, name)
    return nd.train(data, **{"steps": 6, "width": 8, "depth": 1, "batch": 8, **options})


# ---- noise variance decomposition ----------------------------------------------------------------
# The noise covariance of two atoms is the weight of their shared levels, and the variance splits
# exactly into chain, residue and atom components, in both training and sampling.


@given(topologies(), noise_weight_tuples, seeds)
@fewer_examples
def test_math_pca_multiscale_noise_is_centered_part_1_noise(topology, noise_weights, seed):
    expected_covariance = nd.centre(
        nd.centre(compute_expected_covariance(topology.chain, topology.residue, noise_weights)).T
    )
    assert_close(nd.compute_noise_covariance(topology, noise_weights), expected_covariance)
    method = seed_method(
        create_pca_multiscale(
            None, create_gaussian_molecules(topology, 0, 50), topology, noise_weights
        ),
        seed,
    )
    eps = method.noise(torch.zeros(4000, len(topology.residue), 3))
    assert_covariance(eps, expected_covariance)
    assert_close(
        topology.compute_mean_squares(eps).mean(0),
        nd.compute_level_variances(topology, noise_weights),
        0.03,
    )


@given(topologies(), noise_weight_tuples, seeds)
def test_math_estimated_noise_weights_reproduce_level_variances(topology, noise_weights, seed):
    method = seed_method(nd.Multiscale(None, topology.chain, topology.residue, noise_weights), seed)
    x = 7 * nd.centre(method.noise(torch.zeros(2000, len(topology.residue), 3)))
    estimated_weights = nd.fit_noise_weights(x, topology)
    assert min(estimated_weights) >= 0 and estimated_weights[2] > 0
    assert_close(sum(estimated_weights), 1)
    assert_close(
        *(
            variances / variances.sum()
            for variances in (
                nd.compute_level_variances(topology, estimated_weights),
                topology.compute_mean_squares(x).mean(0),
            )
        ),
        0.03,
    )


@given(topologies(), seeds)
def test_math_multiscale_loss_weights_error_by_level(topology, seed):
    x = create_gaussian_molecules(topology, seed, 200)
    method = create_pca_multiscale(StubNetwork(), x, topology, (1, 2, 3), level_weights=(2, 3, 5))
    loss, chain, residue, atom = seed_method(method, seed).compute_losses(x).values()
    assert_close(loss, 2 * chain + 3 * residue + 5 * atom)
    # The error is 1 in each principal component except translation.
    assert_close(chain + residue + atom, 1 - 1 / x.shape[1], 0.1)


@parametrize("sampler", ["ancestral", "heun", "dpmpp"])
def test_math_initial_and_injected_noise_match_training_noise(sampler):
    options = dict(weights=(6, 3, 0.1), width=8, repulsion=False, pose="keep")
    model = nd.new_model(nd.generate_helix_bundles(200, 2, 4), options)
    model.method.net = StubNetwork()
    topology, x = model.transform.topology, model.transform.normalize(model.data.x)
    sampler_config = nd.override_sampler(
        model.config, sampler, 100, eta=0 if sampler == "ancestral" else 1
    )
    noise_variances = nd.compute_level_variances(topology, (6, 3, 0.1))
    for sigma, state in list(model.sample_trajectory(300, nd.Seeded(0), sampler_config))[::20]:
        assert_close(
            topology.compute_mean_squares(state).mean(0)
            / (topology.compute_mean_squares(x).mean(0) + sigma**2 * noise_variances),
            1,
            0.12,
        )


# ---- alignment invariance ------------------------------------------------------------------------
# The aligned pose and the aligned loss are invariant to rotation and translation, denoisers are
# rotation-equivariant, and a mirror image is always distinguished from the original molecule.


@given(seeds, dims, st.integers(4, 12), scales)
def test_math_principal_axes_are_pose_invariant(seed, d, n, scale):
    x = randn(seed, 1, n, d) * scale
    singular_values = torch.linalg.svdvals(nd.centre(x))[0] / scale
    assume((-singular_values.diff()).min() > 0.05)
    projected, projected_transformed = (
        nd.centre(pose) @ nd.compute_principal_axes(pose)
        for pose in (x, apply_rigid_motion(x, seed))
    )
    assert_close(projected / scale, projected_transformed / scale)
    assert_close(projected[0].T @ projected[0] / scale**2, singular_values.square().diag())
    assert_close(nd.compute_principal_axes(x).det(), 1)
    cubed = (projected[0, :, 0] / scale) ** 3
    assert cubed.sum() > -0.01 * cubed.abs().sum()  # the first axis is oriented to positive skew


@given(topologies(), seeds)
def test_math_aligned_and_push_pull_losses_are_pose_invariant_and_zero_at_target(topology, seed):
    x, unrelated = (
        create_gaussian_molecules(topology, seed, 8),
        create_gaussian_molecules(topology, seed + 5, 8),
    )

    bonded = topology.get_hop_mask(3)

    def compute_loss(denoised, aligned=True, push_pull=1.0):
        method = create_pca_multiscale(None, x, topology, (0, 0, 1), aligned=aligned)
        method.push_pull = partial(nd.compute_push_pull_loss, push_pull, bonded, 2)
        method.pca.std.fill_(1)
        method.P_mean, method.P_std = math.log(3), 0
        method.denoise = lambda *_: denoised
        return method.compute_losses(x)["loss"]

    assert_close(compute_loss(apply_rigid_motion(x, seed)), 0)
    assert_close(compute_loss(apply_rigid_motion(unrelated, seed)), compute_loss(unrelated), 1e-3)
    penalty = nd.compute_push_pull_loss(1, bonded, 2, unrelated, x).mean()
    assert_close(
        compute_loss(unrelated, push_pull=5) - compute_loss(unrelated, push_pull=0),
        5 * penalty / 3**2,
        1e-3,
    )
    assert (
        compute_loss(unrelated, push_pull=0) > 0
        and compute_loss(apply_rigid_motion(x, seed), False) > 0.01
    )
    for D in 0 * x, x * torch.tensor([1, 0, 0]):  # coincident, collinear
        assert torch.autograd.grad(compute_loss(D.requires_grad_()), D)[0].isfinite().all()


@given(topologies(), seeds, st.booleans())
@fewer_examples
def test_math_structure_network_is_equivariant_to_rotation_but_not_reflection(
    topology, seed, composite
):
    x = create_gaussian_molecules(topology, seed, 50)
    method = create_pca_edm(None, x, nd.compute_noise_covariance(topology, (0, 0, 1)))
    springs = nd.SpringForces(method.pca, **nd.fit_springs(x))
    config = nd.Config(
        method="multiscale", width=8, pair_layers=1, composite=composite, torsion_forces=True
    )
    net = nd.StructureNet(
        springs, nd.Sinusoids(4, 0.1, 1), topology, 2, replace(config, depth=2, max_neighbors=4)
    )
    method.net = randomize_parameters(net)
    D = partial(method.denoise, sigma=1.0)
    rotation = nd.draw_rotations(x, nd.Seeded(seed))
    denoised = D(x)
    assert_close(D(x @ rotation), denoised @ rotation, 5e-3)
    assert (D(-x) + denoised).abs().max() > 0.05
    for layer in (
        net.pair_layers["1"].head,
        net.pair_layers["1"].message,
    ):  # both outputs affect the result
        layer.weight.zero_()
        assert not torch.allclose(denoised, denoised := D(x))


@given(seeds, dims)
def test_math_chirality_correction_applies_only_to_rigid_folds(seed, d):
    flexible = nd.centre(randn(seed, 40, 12, d))
    rigid = nd.centre(apply_rigid_motion(flexible[[0] * 40], seed))
    D = nd.wrap_reflection_correction(lambda x, sigma: x, nd.find_rigid_structure(rigid))
    assert_close(nd.kabsch(D(reflect(rigid), 1), rigid), rigid)
    assert_close(D(rigid, 1), rigid)
    assert nd.find_rigid_structure(flexible) is None
    mixed_chirality = torch.cat([rigid, reflect(rigid[:3])])
    assert nd.find_rigid_structure(mixed_chirality) is None
    assert nd.find_rigid_structure(rigid[:5]) is None  # too few examples to rule out chance


# ---- sampler determinism -------------------------------------------------------------------------
# For every sampler and method, a seed determines the samples bitwise, another seed changes them,
# and a smaller sample is a prefix of a larger one.

MODEL_CASES = [
    ("moons", dict(method="edm")),
    ("moons", dict(method="ddpm")),
    ("moons", dict(method="edm", preset="textbook")),
    ("moons", dict(method="ddpm", preset="textbook")),
    ("walks", dict(method="edm")),
    ("chains", dict(method="multiscale")),
]


def assert_deterministic(sample, seed, n, extra_count):
    x = sample(n + extra_count, seed)
    assert x.tobytes() == sample(n + extra_count, seed).tobytes()
    assert not np.allclose(x, sample(n + extra_count, seed + 2**32))
    # The prefix matches only approximately, because rounding depends on the batch size.
    assert np.median(abs(sample(n, seed) - x[:n])) < 0.01 * abs(x).mean()


@parametrize("sampler", nd.SAMPLERS)
@parametrize("name, options", MODEL_CASES)
# The sample has at least 10 rows, because fewer could all be clipped to the data's range.
@given(seeds, st.integers(1, 3), st.integers(9, 10), st.integers(2, 3))
@fewer_examples
def test_math_determinism_of_model_samples(sampler, name, options, seed, n, extra_count, steps):
    eta = 0 if nd.SAMPLERS[sampler] in (nd.euler, nd.ipndm) else 0.5
    sample = partial(
        train_small_model(name, **options).sample, sampler=sampler, steps=steps, eta=eta
    )
    assert_deterministic(sample, seed, n, extra_count)


@given(seeds, st.integers(1, 40), st.integers(0, 40))
def test_math_determinism_of_vae_samples(seed, n, extra_count):
    assert_deterministic(train_small_model("walks", method="vae").sample, seed, n, extra_count)


def test_math_sample_blocks_are_prefix_stable_and_distinct_across_indices_and_seeds():
    model = train_small_model("moons")
    sample = partial(model.sample, steps=2)
    x = sample(2 * model.block_size + 5)
    assert_close(sample(model.block_size + 3), x[: model.block_size + 3], 1e-4)
    assert not np.allclose(x[:5], x[model.block_size :][:5])
    assert not np.allclose(sample(5, 2**32), x[model.block_size :][:5])


# ---- the papers' formulas ------------------------------------------------------------------------
# Part 1 reproduces the values of the papers' equations.


@given(schedules, st.floats(0, 1), st.floats(-3, 3), st.floats(-3, 3))
def test_math_ancestral_step_samples_posterior(beta, t_fraction, x_0, x_t):
    """Eq. 7 of DDPM gives the mean, and section 3.2 the two variances that eta selects."""
    assume(len(beta) > 1)
    t = 1 + int(t_fraction * (len(beta) - 2))
    alpha_bar_prev, alpha_bar = (1 - beta).cumprod(0)[t - 1 : t + 1]
    mean = (
        alpha_bar_prev**0.5 * beta[t] * x_0 + (1 - beta[t]) ** 0.5 * (1 - alpha_bar_prev) * x_t
    ) / (1 - alpha_bar)
    sigmas = nd.DDPM(None, beta).sigmas[[t, t - 1]].tolist()
    for eta, variance in (0, beta[t] * (1 - alpha_bar_prev) / (1 - alpha_bar)), (1, beta[t]):
        x = next(
            nd.ancestral(lambda x, sigma: x_0, x_t / alpha_bar**0.5, sigmas, torch.ones_like, eta)
        )
        assert_close(x * alpha_bar_prev**0.5, mean + variance**0.5)


def test_math_dpmpp_matches_worked_example():
    # D = 1 from x = 5 at sigma = 2. Halving sigma at eta = 1 keeps half of the old noise, 4 / 2.
    x = next(nd.dpmpp(lambda x, sigma: ONE, 5 * ONE, [2, 1], torch.ones_like, eta=1))
    assert_close(x, 1 + 2 / 2 + (1 - 1 / 4) ** 0.5)


# ---- extensions to the papers --------------------------------------------------------------------
# Each extension in parts 2 and 3, and the column transform, behaves as its docstring specifies.


@given(topologies(), noise_weight_tuples, seeds, scales)
def test_math_preconditioning_gives_unit_variance_inputs_and_targets(
    topology, noise_weights, seed, sigma
):
    x = create_gaussian_molecules(topology, seed)
    edm = seed_method(create_pca_multiscale(StubNetwork(), x, topology, noise_weights), seed + 9)
    denoised = edm.denoise(x + sigma * edm.noise(x), sigma)
    for atoms in edm.net.inputs[0][0], edm.scale_error(denoised - x, torch.tensor(sigma)):
        assert_close(nd.project_features(atoms, edm.pca.V).square().mean((0, 2)), 1, 0.05)


@given(seeds, st.integers(4, 20))
def test_math_pca_of_few_examples_keeps_leading_components_and_total_variance(seed, n):
    x = randn(seed, n, 30)
    expected_stds = torch.linalg.svdvals(x)[: n // 2 + 1] / n**0.5
    leading_stds, remaining_stds = nd.fit_pca(x)["std"].flip(0).tensor_split([len(expected_stds)])
    assert_close(leading_stds, expected_stds)
    assert_close(
        remaining_stds,
        ((x.square().sum() / n - expected_stds.square().sum()) / len(remaining_stds)).sqrt().item(),
    )
    degenerate_stds = nd.fit_pca(x[:, :1] * torch.tensor([1, 0]))["std"]
    assert 1e-4 < degenerate_stds[0] / degenerate_stds[1] < 1e-2


@given(scales, st.integers(3, 3000), st.integers(1, 4))
def test_math_point_sigmas_span_min_to_max_scale_in_any_unit(unit, n, d):
    x = unit * torch.linspace(-1, 1, n)[:, None] * torch.eye(d)[0]  # a lattice along one axis
    sigma_min, sigma_max, P_mean, P_std = nd.fit_point_sigmas(x, nd.fit_pca(x))
    min_scale = max(2 * unit / (n - 1) / max(d - 1, 1), 0.002 * x.std())
    assert_close(sigma_min / min(min_scale, 0.03 * x.std()), 1, 0.01)
    assert_close(sigma_max / x[:, 0].std(correction=0), 2, 1e-3)
    assert_close(P_mean, math.log(min_scale * sigma_max / 4) / 2, 0.01)
    assert_close(
        torch.special.ndtr(torch.tensor((P_mean - math.log(sigma_max)) / P_std)), 0.01, 1e-3
    )
    x[0] *= 5  # sigma_max must also cover an outlier
    assert nd.fit_point_sigmas(x, nd.fit_pca(x))[1] > 4.99 * unit


@given(scales, st.integers(2, 900))
def test_math_neighbor_distance_of_lattice_equals_spacing_despite_duplicates(spacing, n):
    lattice = spacing * torch.arange(n).double()[:, None].repeat(2, 1)
    assert_close(nd.compute_neighbor_distance(lattice) / spacing, 1)
    assert n / 2 <= len(nd.subsample_rows(lattice, n - 1)) + 1 <= n


@given(seeds, st.integers(1, 6), scales, scales)
def test_math_pca_edm_equals_edm_for_isotropic_data(seed, d, std, sigma):
    x = (torch.linalg.qr(randn(seed, 40, d))[0] * 40**0.5 * std).float()  # covariance s^2 I
    net = StubNetwork(lambda x, t: x.sin() + t[:, None])
    pca_edm, reference_edm = create_pca_edm(net, x, torch.eye(d)), nd.EDM(net, std)
    assert_close(pca_edm.denoise(x, sigma) / std, reference_edm.denoise(x, sigma) / std, 1e-3)


@parametrize("sampler, eta", [(nd.dpmpp, 1), (nd.heun, 0.5), (nd.ancestral, 0)])
@given(topologies(), noise_weight_tuples, seeds)
@fewer_examples
def test_math_untrained_pca_edm_reproduces_covariance_of_each_level(
    sampler, eta, topology, noise_weights, seed
):
    x = create_gaussian_molecules(topology, seed, 500)
    edm = seed_method(create_pca_multiscale(StubNetwork(), x, topology, noise_weights), seed + 7)
    assert_close(
        topology.compute_mean_squares(edm.scale_initial_noise(edm.noise(x), 3)).mean(0),
        topology.compute_mean_squares(x + 3 * edm.noise(x)).mean(0),
        0.2,
    )
    samples = edm.sample(x.shape, 150 if sampler is nd.ancestral else 40, sampler, eta)
    for actual, expected in zip(topology.decompose(samples), topology.decompose(x)):
        assert (
            compute_covariance(actual) - compute_covariance(expected)
        ).norm() <= 0.2 * compute_covariance(expected).norm() + 1e-6


@given(seeds, schedule_names, st.integers(2, 200))
def test_math_velocity_ddpm_equals_ddpm_with_converted_output(seed, name, T):
    x, beta = randn(seed, 50, 4, 3), nd.betas(name, T)
    v = StubNetwork(lambda x_t, t: x_t.sin() + t[:, None, None] / T)

    def predict_eps(x_t, t):
        alpha_bar = (1 - beta).cumprod(0)[t, None, None]
        return alpha_bar.sqrt() * v(x_t, t) + (1 - alpha_bar).sqrt() * x_t

    methods = nd.ExtendedDDPM(v, beta), nd.DDPM(StubNetwork(predict_eps), beta)
    methods[0].predicts_v = True
    sigma = methods[0].sigmas[-1]
    denoised = methods[0].denoise(x, sigma)  # the spring networks must see the same structure
    x_t, t = v.inputs[-1]
    assert_close(nd.VelocityPreconditioner(beta).to_denoised(x_t, t, v(x_t, t)), denoised, 1e-4)
    assert_close(*(seed_method(ddpm, seed).loss(x) for ddpm in methods))
    assert_close(*(ddpm.denoise(x, ddpm.get_sigmas(2)[0]) for ddpm in methods), 1e-4)


@given(seeds, st.floats(0.2, 3))
def test_math_batch_posterior_is_exact_denoiser_of_batch(seed, sigma):
    x, noisy = randn(seed, 30, 2), randn(seed + 1, 30, 2)
    posterior = torch.distributions.Normal(x, sigma).log_prob(noisy[:, None]).sum(-1).softmax(1)
    assert_close(
        nd.compute_batch_posterior_mean(noisy, torch.full((30, 1), sigma), x), posterior @ x
    )


@given(seeds, st.booleans())
def test_math_loss_is_zero_at_batch_posterior_only_with_batch_target(seed, uses_batch_target):
    x = randn(seed, 50, 2)
    edm = nd.PCAEDM(None, nd.PCAPreconditioner(**nd.fit_pca(x)).double(), (0.01, 5, 0, 1))
    edm.denoise = partial(nd.compute_batch_posterior_mean, x=x)

    def predict_eps(x_t, t):
        sigma = ddpm.sigmas[t, None]
        noisy = x_t * (1 + sigma**2).sqrt()
        return (noisy - edm.denoise(noisy, sigma)) / sigma

    ddpm = nd.ExtendedDDPM(StubNetwork(predict_eps), nd.betas("cosine", 9))
    for method in edm, ddpm:
        method.uses_batch_target = uses_batch_target
        assert (seed_method(method, seed).loss(x) < 1e-9) == uses_batch_target


@given(seeds, st.floats(-2, 2))
def test_math_pca_losses_equal_edm_loss_for_distant_isotropic_points(seed, P_mean):
    """For distant points, the batch posterior equals the example itself."""
    x = 1e3 * torch.cat([torch.eye(2), -torch.eye(2)]).double()
    std = 1e3 / 2**0.5
    net = StubNetwork(lambda x, t, y: x.sin() + y)
    reference_edm = nd.EDM(net, std)
    reference_edm.P_mean = P_mean
    preconditioner = nd.PCAPreconditioner(**nd.fit_pca(x)).double()
    method = nd.PCAEDM(net, preconditioner, (0.01, 5, P_mean, 1.2))
    for uses_batch_target in False, True:
        method.uses_batch_target = uses_batch_target
        assert_close(
            seed_method(method, seed).loss(x, y=ONE),
            seed_method(reference_edm, seed).loss(x, y=ONE),
            1e-3,
        )


@parametrize_methods
@given(seeds, st.integers(3, 6))
@fewer_examples
def test_math_fitted_sampler_beats_fixed_samplers_on_new_noise(method_name, seed, steps):
    """The network is nonlinear and conditional, and each sampler gets as many calls."""
    method = create_optimal_method(method_name)
    predict = method.net.function
    method.net = StubNetwork(lambda x, t, y: predict(x, t) + y * x.sin())
    fitted = nd.fit_sampler(method, (200, 4, 3), steps, y=0.05, generator=create_generator(seed))
    assert len(method.net.inputs) == 80 + 24 * steps

    def sample(steps, sampler):
        method.net.inputs.clear()
        x = method.sample((50, 4, 3), steps, sampler, y=0.05, generator=create_generator(seed + 1))
        assert len(method.net.inputs) == steps
        return x

    converged = sample(100, nd.ipndm)
    errors = [(sample(steps, s) - converged).std() for s in (fitted, nd.ipndm, nd.dpmpp, nd.euler)]
    assert errors[0] < 0.5 * min(errors[1:])


def test_math_fitted_sampler_rejects_other_settings():
    method = create_optimal_method("EDM")
    sampler = nd.fit_sampler(method, (9, 4, 3), 3)
    with pytest.raises(TypeError, match="eta"):
        nd.fit_sampler(method, (9, 4, 3), 3, eta=1)
    for steps, eta in (4, 0), (3, 1):
        with pytest.raises(ValueError, match=f"steps=3 and eta=0, got {steps} and {eta}"):
            method.sample((9, 4, 3), steps, sampler, eta)
    with pytest.raises(ValueError, match="from 1 to 20, got 21"):
        nd.fit_sampler(method, (9, 4, 3), 21)


@given(st.floats(1, 3), scales)
def test_math_autoguidance_extrapolates_only_within_sigma_interval(guidance_scale, sigma):
    D = nd.wrap_autoguidance(
        lambda x, sigma: 5 * x, lambda x, sigma: 3 * x, guidance_scale, 0.1, 20
    )
    assert_close(D(ONE, sigma), 3 + 2 * guidance_scale if 0.1 <= sigma <= 20 else 5)


@given(seeds, st.floats(0.1, 6), scales)
def test_math_repulsion_separates_atoms_to_contact_distance_about_midpoint(seed, distance, sigma):
    x = apply_rigid_motion(torch.tensor([[[0, 0, 0], [distance, 0, 0], [50, 0, 0]]]).double(), seed)
    y = nd.wrap_repulsion(lambda x, sigma: x, 3 - 3 * torch.eye(3), 0.02, 1)(x, sigma)
    assert_close(
        nd.compute_norm(y[0, 0] - y[0, 1]), max(distance, 3) if 0.02 <= sigma <= 1 else distance
    )
    assert_close(y[0, :2].mean(0), x[0, :2].mean(0))
    assert_close(y[0, 2], x[0, 2])


@given(st.floats(0.3, 3), scales)
def test_math_spring_force_restores_rest_length_scaled_by_std_and_sigma(stretch, sigma):
    pairs = torch.tensor([[[0, 0], [1.5, 0]], [[0, 0], [2.5, 0]]])  # distance: mean 2, std 0.5
    springs = nd.SpringForces(nd.PCAPreconditioner(*[ONE] * 4), **nd.fit_springs(pairs))
    strain, force_basis = springs.compute_strains(
        stretch * pairs.mean(0)[None], torch.tensor([math.log(sigma) / 4])
    )
    normalized_strain = (2 - 2 * stretch) / math.hypot(0.5, sigma)
    assert_close(strain * (1 + abs(normalized_strain)) ** 0.5, normalized_strain)
    force = springs.sum_forces(torch.ones_like(strain), force_basis)
    assert_close(
        force * (1 + abs(normalized_strain)) ** 0.5,
        [[-normalized_strain, 0], [normalized_strain, 0]],
    )


@given(seeds, st.integers(2, 12))
def test_math_springs_connect_nearest_neighbors_in_any_pose(seed, n):
    x = randn(seed, 1, n, 3)
    distances, neighbor_indices = nd.compute_distances(x)[0].sort()
    poses = apply_rigid_motion(x.expand(9, n, 3), seed)
    springs = nd.fit_springs(poses)
    assert torch.equal(springs["neighbor_index"], neighbor_indices[:, 1:7])
    assert_close(springs["rest_length"][..., 0], distances[:, 1:7])
    assert_close(springs["variance"], 0)
    assert_close(nd.compute_rms_distances(poses), nd.compute_distances(x)[0])
    assert_close(nd.compute_rg(poses), (distances.square().mean() / 2).sqrt())


@given(seeds)
def test_math_frames_are_right_handed_and_rotation_equivariant(seed):
    x = randn(seed, 5, 3, 3)
    axes, rotation = nd.build_frames(*x.unbind(1)), nd.draw_rotations(x, nd.Seeded(seed))
    assert_close(axes.det(), 1)
    assert_close(nd.build_frames(*(x @ rotation + 3).unbind(1)), rotation.mT @ axes, 1e-4)
    local = (x - x[:, :1]) @ axes  # point 2 is on the x axis, point 1 in the xz plane
    assert_close(local[:, 2, 1:], 0)
    assert_close(local[:, 1, 1], 0)
    assert (local[:, 2, 0] > 0).all() and (local[:, 1, 2] < 0).all()


@given(seeds, st.floats(-3, 3))
def test_math_torsion_measures_dihedral_and_its_force_preserves_bond_lengths(seed, phi):
    x = apply_rigid_motion(
        torch.tensor([[[1, 0, -0.4], [0, 0, 0], [0, 0, 1.5], [math.cos(phi), math.sin(phi), 2]]]),
        seed,
    )
    assert_close(nd.compute_torsions(x), phi, 1e-4)
    assert_close(nd.compute_torsions(reflect(x)), -phi, 1e-4)
    torsion_layer = nd.TorsionForces(torch.arange(4)[None], 1).requires_grad_(False)
    torsion_layer.head.bias[5] = 1e-3  # the gain is sin(3 phi) / 1000
    force = torsion_layer(x, torch.zeros(1, 1))
    assert_close(force.sum(1), 0)
    displaced = x + force * torch.tensor([1, 0, 0, 1])[:, None]
    assert_close(abs(nd.compute_torsions(displaced) - phi) / 2e-3, abs(math.sin(3 * phi)), 0.01)
    assert_close(nd.compute_norm(displaced.diff(dim=1)), nd.compute_norm(x.diff(dim=1)))


def test_math_each_inner_bond_has_one_torsion():
    bonds = torch.tensor([[0, 1], [1, 2], [2, 3], [1, 4], [4, 5], [4, 6]])
    topology = nd.Topology(*torch.zeros(2, 7).long(), bonds)
    assert topology.find_torsions().tolist() == [[0, 1, 2, 3], [0, 1, 4, 5]]


@given(topologies(), st.integers(0, 4))
def test_math_topology_computes_hop_masks_and_trace_atoms(topology, hops):
    i = torch.arange(len(topology.chain))
    assert torch.equal(
        topology.get_hop_mask(hops),
        ((i[:, None] - i).abs() <= hops) & (topology.chain[:, None] == topology.chain),
    )
    residue_atoms = [i[topology.residue == r].tolist() for r in range(topology.counts[1])]
    assert topology.trace_index.tolist() == [atom_indices[:2][-1] for atom_indices in residue_atoms]


TETRAHEDRON = 0.87 * torch.tensor([[1.0, 1, 1], [0, 0, 0], [1, -1, -1], [-1, 1, -1]]).double()


@given(seeds, st.sampled_from([1, -1]))
def test_math_inverted_stereocenter_is_corrected_and_planar_one_is_ignored(seed, chirality):
    topology = nd.Topology(*torch.zeros(2, 4).long(), torch.tensor([[0, 1], [1, 2], [1, 3]]))
    x = apply_rigid_motion(chirality * TETRAHEDRON + 0.05 * randn(seed, 5, 4, 3), seed)
    stereocenters = nd.find_stereocenters(x, topology)
    assert (
        stereocenters[:, 0].tolist() == [1]
        and (nd.compute_signed_volumes(x, stereocenters) > 0).all()
    )
    D = nd.wrap_chirality_correction(lambda x, sigma: x, stereocenters)
    assert_close(D(x, 1), x)
    assert_close(nd.kabsch(D(reflect(x), 1), x), x)
    x[:, 1] = x[:, [0, 2, 3]].mean(1)
    assert not len(nd.find_stereocenters(x, topology))


@given(seeds, st.floats(0.6, 2))
@fewer_examples
def test_math_linear_vae_samples_its_gaussian_and_reaches_guidance_target(seed, rg):
    vae = seed_method(nd.GuidedVAE([4, 2], 2, 8, 1), seed)
    A = randn(seed, 2, 8).float()
    vae.decoder.forward = lambda z: torch.cat([z @ A, 0 * z @ A - 1], 1)
    std = math.log(1 + math.exp(-2)) + 1e-3
    x = vae.sample(20_000).flatten(1)
    assert_covariance(x[..., None], A.T @ A + std**2 * torch.eye(8))
    residual = x - x @ A.pinverse() @ A
    assert_close(residual.square().sum(1).mean() / 6 / std**2, 1, 0.03)
    assert_close(nd.compute_rg(vae.sample(20, rg=rg)), rg, 1e-3)


@given(seeds, st.integers(1, 20), st.integers(1, 20), scales)
def test_math_muon_preserves_singular_vectors_and_equalizes_singular_values(
    seed, row_count, column_count, scale
):
    u, s, vt = torch.linalg.svd(randn(seed, row_count, column_count), full_matrices=False)
    (update,) = nd.orthogonalize(u[None] * scale * torch.linspace(1, 0.1, len(s)) @ vt)
    projected = u.T @ update @ vt.T / max(1, row_count / column_count) ** 0.5
    assert_close(projected, projected.diag().diag())
    assert projected.diag().min() > 0.6 and projected.diag().max() < 1.25


def test_math_adam_matches_torch_adam():
    model = nd.new_model(nd.read_data("moons"), dict(optimiser="adam", width=8, lr=0.01))
    reference_parameters = list(copy.deepcopy(model.method).parameters())
    optimizer = nd.MuonAdam(model)
    reference_optimizer = torch.optim.Adam(reference_parameters, 0.01)
    for t in range(1, 20):
        for i, parameter in enumerate(reference_parameters):
            parameter.grad = 10.0 ** -(t % 9) * randn(100 * t + i, *parameter.shape).float()
        optimizer.step(
            torch.cat([parameter.grad.flatten() for parameter in reference_parameters]), t
        )
        reference_optimizer.step()
    assert_close(
        parameters_to_vector(model.method.parameters()), parameters_to_vector(reference_parameters)
    )


def test_math_muon_step_size_warms_up_and_decays_to_zero():
    model = nd.new_model(nd.read_data("moons"), dict(steps=200, width=8, lr=0.01))
    mlp = model.method.net.mlp
    optimizer = nd.MuonAdam(model)
    gradient = torch.ones_like(parameters_to_vector(mlp.parameters()))
    for t in range(1, 201):
        hidden, head = mlp.layers[1].weight.clone(), mlp.head.weight.clone()
        optimizer.step(t * gradient, t)  # clipping removes the factor t
        lr = 0.01 * np.interp(t, [0, 20, 41, 201], [0, 1, 1, 0])
        assert 0.6 < (hidden - mlp.layers[1].weight).sum() / 8 / lr < 1.25
        assert_close((head - mlp.head.weight) / lr, 0.4, 0.01)


@parametrize(
    "distance, true_distance, bonded, expected_loss",
    [(1, 5, 0, 4), (1, 2, 0, 1), (4, 5, 0, 0), (9, 2, 0, 0), (4, 2, 1, 2), (0, 2, 1, 2)],
)
def test_math_push_pull_repels_only_pairs_below_contact_and_true_distance(
    distance, true_distance, bonded, expected_loss
):
    pairs = torch.tensor([[[0, 0], [distance, 0.0]], [[0, 0], [true_distance, 0]]])[:, None]
    assert (
        nd.compute_push_pull_loss(1, torch.eye(2).bool() | bool(bonded), 3.0, *pairs)
        == expected_loss
    )


@given(seeds)
def test_math_vae_loss_is_negative_elbo(seed):
    vae, x = randomize_parameters(nd.VAE([3], 2, 8, 2)), randn(seed, 5, 3).float()
    Normal, (mu, log_std) = torch.distributions.Normal, vae.encode(x)
    z = mu + log_std.exp() * nd.Seeded(seed).randn(5, 2)
    kl = torch.distributions.kl_divergence(Normal(mu, log_std.exp()), Normal(0, 1))
    elbo = (Normal(*vae.decode(z)).log_prob(x).sum() - kl.sum()) / x.numel()
    assert_close(seed_method(vae, seed).loss(x), -elbo - math.log(2 * math.pi) / 2)


def create_non_gaussian_columns(seed, n):
    """Return 5 columns: counts, zero-inflated, long-tailed, constant and with a large offset."""
    rng = default_rng(seed)
    zero_inflated = np.where(rng.random(n) < 0.7, 0, rng.gamma(2, 50, n).round(2))
    large_offset = 1e9 + rng.normal(size=n)
    return np.c_[
        rng.poisson(2, n), zero_inflated, rng.lognormal(0, 1, n), np.full(n, 0.1), large_offset
    ]


def fit_point_transform(x):
    """Fit a point transform to all rows of x, with no validation split."""
    return nd.PointData(x, np.zeros(len(x), bool), []).create_transform(nd.Config(method="vae"))


@given(seeds, st.integers(5, 3000))
def test_math_column_transform_is_invertible_and_stays_in_support(seed, n):
    x = create_non_gaussian_columns(seed, n)
    transform = fit_point_transform(x)
    restored = transform.denormalize(transform.normalize(x, nd.Seeded(seed)))
    bulk = [column[~nd.find_isolated_values(column)] for column in x.T]
    x = x.clip(list(map(min, bulk)), list(map(max, bulk)))
    assert_close(restored - x, 0, 1e-3)
    # Tied values must get distinct scores.
    assert transform.normalize(x, nd.Seeded(seed))[:, 1].unique().numel() > 0.9 * n or n < 50
    rows = transform.denormalize(torch.linspace(-9, 9, 200)[:, None].expand(200, 5))
    assert (np.diff(rows, axis=0) >= 0).all()
    assert (rows[0] == x.min(0)).all() and (rows[-1] == x.max(0)).all()
    assert (rows[:, 0] % 1 == 0).all() and (rows[:, 1].round(2) == rows[:, 1]).all()


@given(seeds, st.integers(30, 3000))
def test_math_column_transform_skips_gaps_and_preserves_frequencies(seed, n):
    rng = default_rng(seed)
    with_sentinel = np.where(np.arange(n) % 9, rng.normal(50, 5, n), -999)
    x = np.c_[rng.choice([1, 2, 5, 20, 100], n), with_sentinel, rng.normal(size=n)]
    transform = fit_point_transform(x)
    rows = transform.denormalize(torch.linspace(-9, 9, 20_000)[:, None].expand(-1, 3))
    assert set(rows[:, 0]) == set(x[:, 0])
    assert not ((rows[:, 1] > -999) & (rows[:, 1] < with_sentinel[with_sentinel > 0].min())).any()
    scores = transform.normalize(x, nd.Seeded(seed))
    assert_close(transform.denormalize(scores), x, 1e-3)
    assert_close(scores.mean(0), 0, 0.25)
    assert_close(scores.std(0), 0.9, 0.15)
    assert_close(
        transform.normalize(x)[:, 2], fit_point_transform(100 * x - 3).normalize(100 * x - 3)[:, 2]
    )
    assert np.corrcoef(scores[:, 2], x[:, 2])[0, 1] > 0.97  # nearly linear for a Gaussian column


def test_column_transform_interpolates_long_tail():
    x = default_rng(0).lognormal(size=(400, 1))
    rows = fit_point_transform(x).denormalize(torch.linspace(0, 2.8, 3000)[:, None])
    assert rows.max() > np.sort(x[:, 0])[-2] and np.isin(rows, x).mean() < 0.01


@given(seeds, scales)
@fewer_examples
def test_math_normal_scores_dominate_in_skewed_or_tied_columns_in_any_unit(seed, scale):
    z = randn(seed, 4000).numpy()
    clusters = z / 9 + np.arange(4000) % 2
    sparse = np.where(np.arange(4000) < 40, z, 0)
    x = np.c_[np.exp(z), np.maximum(z, 0), clusters, sparse, z]
    scores = fit_point_transform(x).normalize(x, nd.Seeded(seed)).numpy()
    for column in 0, 1:
        assert_close(np.quantile(scores[:, column], [0.023, 0.5, 0.84]), [-2, 0, 1], 0.12)
    for column in 2, 4:
        standardized = (x[:, column] - x[:, column].mean()) / x[:, column].std()
        normal_scores = torch.special.ndtri(
            torch.tensor(x[:, column].argsort().argsort() + 0.5) / 4000
        )
        assert_close(
            scores[:, column],
            0.3 * normal_scores.numpy() + 0.7 * 2 * np.arcsinh(standardized / 2),
            0.05,
        )
    assert_close(
        fit_point_transform(scale * x).normalize(scale * x),
        fit_point_transform(x).normalize(x),
        1e-3,
    )


@given(seeds, scales)
def test_math_w1_measures_shift_in_units_of_std(seed, shift):
    x = randn(seed, 1000, 2)
    assert_close(nd.compute_w1(x + shift * x.std(0, correction=0), x), shift)
    # For a constant column, 1% of its value replaces the std.
    assert_close(nd.compute_w1(torch.full((9, 2), 51.0), torch.full((9, 2), 50.0)), 2)
    assert nd.compute_w1(x, 0 * x) > nd.compute_w1(0 * x, 0 * x) == 0


# ---- standalone use of part 1 --------------------------------------------------------------------


def load_parts_before(part):
    """Execute the source of nanodiff.py that precedes `part`, and return it as a module."""
    source = Path(nd.__file__).read_text("utf-8")
    module = ModuleType(f"nanodiff_before_part_{part}")
    sys.modules[module.__name__] = module  # dataclasses resolve annotations there
    exec(source[: source.index(f"\n# ==== {part}")], vars(module))
    return module


@parametrize("options", [{}, dict(method="ddpm"), dict(method="vae"), dict(preset="textbook")])
def test_parts_1_to_3_alone_give_same_point_samples(options):
    def generate_samples(module):
        data = module.from_array(module.toy_points("circles"))
        model = module.new_model(data, options | dict(steps=5))
        module.fit(model)
        return model.sample(3).tolist()

    assert generate_samples(load_parts_before(4)) == generate_samples(nd)


@pytest.fixture
def part_1_module(monkeypatch, tmp_path):
    """Install part 1 alone as the module `diffusion`, as the README's command does."""
    monkeypatch.setitem(sys.modules, "diffusion", load_parts_before(2))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


README = (ROOT_DIRECTORY / "README.md").read_text("utf-8")


def extract_code_block(text, heading=""):
    return re.search(rf"{heading}.*?```python\n(.*?)```", text, re.S)[1]


def execute_code(code):
    exec(code, namespace := {})
    return SimpleNamespace(**namespace)


def run_recipe(title):
    markdown = (ROOT_DIRECTORY / "docs/recipes.md").read_text("utf-8")
    return execute_code(
        extract_code_block(markdown, "## Setup") + extract_code_block(markdown, f"## {title}")
    )


def assert_mostly_close(values, expected, tolerance):
    assert nd.compute_fraction((values - expected).abs() < tolerance) > 0.75


@parametrize("name", ["EDM", "DDPM"])
def test_readme_custom_network_example_learns(part_1_module, name):
    code = extract_code_block(README)
    if name == "DDPM":
        method, embedding = re.findall("`(.*?)`", re.search(r"\| DDPM .*", README)[0])
        code = re.sub(r"Sinusoids\(.*?\)", embedding, re.sub("method = .*", method, code))
    radius = execute_code(code).x.norm(dim=1)
    assert abs(radius.mean() - 0.7) < 0.01 and radius.std() < 0.04


def test_class_labels_recipe(part_1_module):
    result = run_recipe("Class labels")
    assert_close(result.plain.mean(0), 0.2, 0.04)
    assert_close(nd.compute_fraction(result.plain.sum(1) < 0), 0.17, 0.04)
    assert nd.compute_fraction(result.guided.sum(1) < 0) < 0.03 and result.guided.mean() > 0.3


def test_multiscale_recipe(part_1_module):
    result = run_recipe("Multiscale")
    assert result.multiscale < 0.045 < result.plain < 0.15


def test_padded_batches_recipe(part_1_module):
    result = run_recipe("Padded batches")
    assert not result.samples[~result.mask].any()
    assert result.by_level.shape == (3,)
    assert abs(result.bonds.mean() - 3.8) < 0.3 and result.bonds.std() < 0.6


def test_production_loop_recipe_synchronizes_two_ranks_and_resumes(part_1_module, tmp_path):
    markdown = (ROOT_DIRECTORY / "docs/recipes.md").read_text("utf-8")
    script = extract_code_block(markdown, "## A production loop")
    script += "torch.save([*method.parameters(), validation_loss], f'rank{rank}')"
    source = Path(nd.__file__).read_text("utf-8")
    Path("diffusion.py").write_text(source.partition("\n# ==== 2")[0], "utf-8")
    run_on_two_ranks(script, tmp_path)
    a, b = (torch.load(f"rank{rank}") for rank in range(2))
    assert all(map(torch.equal, a, b)) and a[-1] < 0.9
    script = script.replace("STEPS = 400", "STEPS = 500").replace("lr=3e-3", "lr=9")
    run_on_two_ranks(script, tmp_path)  # the checkpoint restores the learning rate
    assert torch.load("rank0")[-1] < 0.9
    checkpoint = torch.load("checkpoint.pt")
    assert checkpoint["step"] == 500 and checkpoint["optimizer"]["state"][0]["step"] == 500


@parametrize("method_name", ["DDPM", "EDM"])
def test_loss_compiles_to_one_graph_and_denoiser_does_not_recompile_per_sigma(method_name):
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    method = create_method(nd.MLP(2, nd.Sinusoids(4, 0.1, 1), width=8, depth=1), method_name)
    x = randn(0, 8, 2).float()
    losses = []
    for module in method, torch.compile(method, fullgraph=True, backend=count_graphs):
        torch.manual_seed(0)
        losses.append(module(x).item())
    assert losses[0] == losses[1] and len(graphs) == 1
    denoiser = torch.compile(method.denoise, fullgraph=True, backend=count_graphs)
    method.sample(x.shape, 10, nd.euler, denoiser=denoiser)
    assert len(graphs) <= 3  # torch specializes on the first sigma, and then makes it an input


@parametrize(
    "data, options, functions",
    [
        ("circles", {}, "EDM.loss EDM.denoise EDM.scale_error"),
        (create_random_walks(), {}, "EDM.loss EDM.denoise EDM.scale_error"),
        ("chains", {}, "EDM.loss EDM.denoise EDM.scale_error Multiscale.noise"),
        ("circles", dict(method="ddpm"), "DDPM.loss DDPM.denoise"),
    ],
    ids=["points", "beads", "atoms", "ddpm"],
)
def test_editing_part_1_changes_samples_of_default_models(monkeypatch, data, options, functions):
    def train_and_sample():
        model = nd.train(data, steps=2, batch=4, width=8, depth=1, **options)
        return model.sample(2, steps=3)

    def perturb(function):
        """Negate a loss, since the optimizer ignores its scale, and shift any other result."""
        sign = -1 if function.__name__ == "loss" else 1
        return lambda *args, **kwargs: sign * function(*args, **kwargs) + 0.01

    expected = train_and_sample()
    for class_name, name in (function.split(".") for function in functions.split()):
        method_class = getattr(nd, class_name)
        with monkeypatch.context() as patch:
            patch.setattr(method_class, name, perturb(getattr(method_class, name)))
            assert (train_and_sample() != expected).any()


def test_aligned_loss_recipe(part_1_module):
    assert run_recipe("The aligned loss").mean_distance < 0.2


@pytest.mark.skipif(not os.getenv("NANODIFF_DOWNLOAD"), reason="NANODIFF_DOWNLOAD is not set")
def test_pretrained_network_recipe(part_1_module):
    """20 network calls approximate the images that diffusers gets from the same noise in 100."""
    from diffusers import DPMSolverMultistepScheduler

    result = run_recipe("A pretrained network")
    scheduler = DPMSolverMultistepScheduler(beta_start=1e-4, beta_end=0.02)
    scheduler.set_timesteps(100)
    torch.manual_seed(0)
    x = torch.randn(result.images.shape)[:2]
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(result.method.net(x, t), t, x).prev_sample
    assert (result.images[:2] - x).std() < 0.02


def test_images_recipe(part_1_module):
    images = run_recipe("Images").images
    assert (
        nd.compute_fraction(
            ((images.abs() - 0.5).abs() < 0.25).all(3) & (images.sign().std(3) == 0)
        )
        > 0.9
    )
    assert_close(nd.compute_fraction(images > 0), 0.5, 0.07)


@parametrize("title", ["Flow matching", "Few steps", "A fitted sampler"])
def test_ring_recipes_sample_ring(part_1_module, title):
    x = run_recipe(title).x
    assert_mostly_close(x.norm(dim=1), 0.7, 0.06)
    assert_close(x.T.cov(), 0.245 * torch.eye(2), 0.04)


def test_exact_denoiser_recipes(part_1_module):
    result = run_recipe("A sampler alone")
    assert_close(result.x.T.cov(), result.C, 0.016)
    x = run_recipe("Inpainting").x
    assert (x[:, 0] == 0.5).all()
    assert_close([x[:, 1].mean(), x[:, 1].std()], [0.45, 0.218], 0.034)
    result = run_recipe("Inversion")
    assert_close((result.noise / 80).T.cov(), torch.eye(2), 0.1)
    assert (result.reconstructed - result.x).abs().max() < 0.02
    result = run_recipe("Score")
    gaussian = torch.distributions.MultivariateNormal(torch.zeros(2), result.C)
    assert (result.log_likelihood - gaussian.log_prob(result.x)).abs().max() < 0.03
    assert_close(result.compute_score(result.x, 1), -result.x @ (result.C + torch.eye(2)).inverse())


def test_notebook_recipe(part_1_module):
    pytest.importorskip("matplotlib")
    result = run_recipe("In a notebook")
    assert [row["step"] for row in result.history] == list(range(1, 300, 3))
    assert (
        result.history[-1]["loss"] < 0.8 * result.history[0]["loss"]
        and result.metrics["nn_accuracy"] < 0.6
    )
    assert_close(result.states[-1], result.model.sample(500, seed=1))
    std_ratio = result.states.std(1) / result.model.data.x.std(0)
    assert_close(std_ratio[0], math.hypot(1, result.model.method.sigma_max), 0.15)
    assert result.states.shape == (33, 500, 2) and Path("moons.png").stat().st_size > 50_000


@parametrize_methods
def test_part_1_supports_float64_and_autocast(method_name):
    method = create_method(nd.MLP(12, nd.Sinusoids(4, 0.1, 1), width=8, depth=1), method_name)
    x = randn(0, 64, 4, 3)
    loss = seed_method(method, 0).loss(x.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(seed_method(method, 0).loss(x.float()), loss, 0.01)
        assert method.sample((2, 4, 3)).dtype == torch.float32
    assert_close(seed_method(method.double(), 0).loss(x), loss)
    assert method.sample((2, 4, 3)).dtype == torch.float64


@parametrize("name, method_class", [("ddpm", nd.DDPM), ("edm", nd.EDM)])
def test_textbook_preset_uses_part_1_classes(name, method_class):
    model = train_small_model("moons", method=name, preset="textbook")
    assert (type(model.method), type(model.method.net)) == (method_class, nd.MLP)
    x = seed_method(model.method, 3).sample((9, 2), eta=model.config.eta)
    assert_close(model.transform.denormalize(x), model.sample(9, 3))
    assert_close(model.transform.normalize(model.data.draw_examples()).std(0), 1, 1e-3)


def test_model_sample_matches_method_sample():
    model = train_small_model("moons")
    x = seed_method(model.method, 3).sample((9, 2), eta=model.config.eta)
    assert_close(model.transform.denormalize(x), model.sample(9, 3))


# ---- tables and arrays ---------------------------------------------------------------------------


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs the CLI in an empty directory and returns its stdout.

    With `expected_error`, the exit status must be 2 and the last line of stderr must match that
    pattern. Otherwise the status must be `expected_status`. `run_cli.stderr` holds the last stderr.
    """
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, expected_error=None, expected_status=0):
        capsys.readouterr()
        status = nd.main(" ".join(arguments).split())
        stdout, run_cli.stderr = capsys.readouterr()
        assert status == (2 if expected_error else expected_status), run_cli.stderr
        if expected_error:
            assert re.match(f"nanodiff: .*{expected_error}", run_cli.stderr.splitlines()[-1]), (
                run_cli.stderr
            )
        return stdout

    return run_cli


TABLE_ROWS = [(1.5, -2.25), (0.125, 4.0), (3.0, 0.5), (7.75, 1.0)]


def format_table(header, row_template):
    return header + "".join(
        row_template.format(x=x, y=y, i=i, n=i + 1) for i, (x, y) in enumerate(TABLE_ROWS)
    )


@parametrize(
    "text, names",
    [
        (format_table("x,y\n", "{x},{y}\n"), "xy"),
        (format_table("", "{x}\t{y}\n"), ""),
        (format_table("# made by numpy\n", "  {x:e}   {y:e}\n"), ""),
        (format_table("# x y\n", "{x} {y}\n"), "xy"),
        (format_table("# two columns\n@TYPE xy\n@ legend\n", "{x} {y}\n"), ""),
        (format_table("\ufeffx;y\r\n", "{x};{y}\r\n;\r\n"), "xy"),
        (format_table("x;y\n", "{x};{y}\n").replace(".", ","), "xy"),
        (format_table("Run 3 of 7\n\nx,y\n", "{x}, {y}\n"), "xy"),
        (format_table("Results,,\nx,y,\n(m),(s),\n", "{x},{y},\n"), "xy"),
        (format_table("Results of run A\nx y\n", "{x} {y}\n"), "xy"),
        (format_table("x,y\nmm,kg\n", "{x},{y},\n"), "xy"),
        (format_table('"wing\nspan",y\n', "{x},{y}\n"), ["wing\nspan", "y"]),
        (format_table("Results,\n", "{x},{y}\n"), ""),
        (format_table("Results\n", "{x}\t{y}\n"), ""),
        (format_table("land,2019,2020\n", "a,{x},{y}\n"), ["2019", "2020"]),
        (format_table("# 400,450\n", "{x},{y}\n"), ["400", "450"]),
        (format_table("#,Na,Mg\n", "#ff0,{x},{y}\n"), ["Na", "Mg"]),
        (format_table(",x,y\n", "{i}0,{x},{y}\n"), "xy"),
        (format_table(",0,1\n", "{i},{x},{y}\n"), "01"),
        (format_table('"x" "y"\n', '"{n}" {x} {y}\n'), "xy"),
        (format_table("row,x,name,y,Class\n", '{n},{x},"a, b",{y},7\n'), "xy"),
        (format_table(",10,20\n", "{i},{x},{y}\n"), ["10", "20"]),
        (format_table("model,x,y\n", "m{i},{x},{y}\n").replace("m0", "626"), "xy"),
        (format_table("#1,#2\n", "{x},{y}\n"), ["#1", "#2"]),
        (format_table("id,x,\n", "{i},{x},{y}\n"), ["x", "#3"]),
        (format_table("#\tx\ty\n", "#\t{x}\t{y}\n"), "xy"),
        (format_table("zone,caseID,x,y\n", "3. Coastal,{n}7,{x},{y}\n"), "xy"),
        (format_table("tags,x,y\n", "a;b|P{i},{x},{y}\n"), "xy"),
        (format_table("site,x,y\n", "s{i},{x},{y}\n").replace("s0", "NA"), "xy"),
    ],
)
def test_read_table_parses_common_formats(tmp_path, text, names):
    (tmp_path / "T.CSV").write_bytes(text.encode())
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode()))
    for data in map(nd.read_data, tmp_path.iterdir()):
        assert (data.x.tolist(), data.labels) == ([list(row) for row in TABLE_ROWS], list(names))


def read_csv_text(text):
    Path("t.csv").write_text(text, "utf-8")
    return nd.read_data("t.csv")


def format_csv_rows(x, label_template=""):
    return "".join(
        label_template.format(i) + ",".join(map(str, row)) + "\n"
        for i, row in enumerate(x.tolist())
    )


def create_height_table(n=40, d=3):
    return default_rng(0).normal(170, 10, (n, d)).round(1)


@parametrize("name", ["Weight (kg)", "Sensor 1", "mass, kg"])
def test_read_table_does_not_split_single_column_name(run_cli, name):
    data = read_csv_text(name + "\n" + format_csv_rows(create_height_table(d=1)))
    assert (data.x.tolist(), data.labels) == (create_height_table(d=1).tolist(), [name])


@parametrize("header", ["2023,2022,2021", "0,1,2", "2019,2020,2021"])
@parametrize(
    "order", [slice(None), (-create_height_table()[:, 0]).argsort()], ids=["unsorted", "sorted"]
)
def test_read_table_treats_consecutive_integers_as_header(run_cli, header, order):
    data = read_csv_text(header + "\n" + format_csv_rows(create_height_table()[order]))
    assert (data.x.tolist(), data.labels) == (
        create_height_table()[order].tolist(),
        header.split(","),
    )


@parametrize(
    "header, x",
    [
        ("400.5,402.5,404.5", create_height_table()),
        ("400.5,402.5,404.5", -np.sort(-create_height_table(), 0)),
        ("0.5,1.0,2.0", np.sort(create_height_table(), 0)),
        ("0.1,10", create_height_table(d=2) / [1, 17]),
        ("0", create_height_table(d=1) - 170),
        ("0,1,2,3,4", create_height_table(d=5).astype(int) % 9),
        ("0,1", np.c_[np.arange(1, 30) / 10, np.cos(np.arange(1, 30) / 10)]),
        ("2021,2022", (12 * create_height_table(d=2)).astype(int)),
    ],
)
def test_read_table_rejects_ambiguous_first_row_and_accepts_hinted_fixes(run_cli, header, x):
    with pytest.raises(ValueError, match="row 1 could be a header or data: .* '# '.* add a header"):
        read_csv_text(f"{header}\n{format_csv_rows(x)}")
    assert read_csv_text(f"# {header}\n{format_csv_rows(x)}").x.tolist() == x.tolist()
    assert (
        len(read_csv_text(f"{re.sub('[^,]+', 'a', header)}\n{header}\n{format_csv_rows(x)}").x)
        == len(x) + 1
    )


@parametrize(
    "text",
    [
        "2000,2001\n1990,1995\n2011,2010\n",
        "1,10\n" + format_csv_rows(np.arange(2, 30)[:, None] * [2, 10]),
        "0,1\n1,1\n0,1\n1,0\n0,0\n0,1\n",
        "171.5,900.5\n" + format_csv_rows(create_height_table(d=2)),
    ],
    ids=["years", "integer curve", "binary", "one outlier"],
)
def test_read_table_treats_plausible_first_row_as_data(run_cli, text):
    assert read_csv_text(text).x.tolist() == np.loadtxt("t.csv", delimiter=",").tolist()


@parametrize("d", [1, 3])
@parametrize(
    "aggregate, row_index, row_count",
    [(np.sum, 0, 40), (np.sum, 20, 20), (np.sum, 20, 40), (np.sum, 40, 40), (np.mean, 40, 40)],
)
def test_read_table_rejects_sum_or_mean_row_with_any_label(
    run_cli, aggregate, row_index, row_count, d
):
    x = create_height_table(d=d)
    lines = format_csv_rows(x, "g{},").splitlines(keepends=True)
    lines.insert(row_index, format_csv_rows(aggregate(x[:row_count], 0, keepdims=True), "Alle,"))
    with pytest.raises(ValueError, match=f"row {row_index + 2} looks like a total"):
        read_csv_text(",".join("kxyz"[: d + 1]) + "\n" + "".join(lines))


@st.composite
def random_tables(draw):
    """Generate 20 to 60 rows of independent values, as (string cells, numeric array)."""
    rng = default_rng(draw(seeds))
    n = draw(st.integers(20, 60))
    generators = [
        lambda: rng.normal(0, draw(scales), n),
        lambda: rng.lognormal(3, 1, n).round(2),
        lambda: rng.integers(draw(st.sampled_from([2, 10, 5000])), size=n),
    ]
    columns = [
        generate_column()
        for generate_column in draw(st.lists(st.sampled_from(generators), min_size=1, max_size=5))
    ]
    return [list(map(str, row)) for row in zip(*columns)], np.stack(columns, 1)


def read_csv_lines(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    path.write_bytes("".join(lines).encode())
    return nd.read_data(path)


@given(random_tables(), st.booleans())
@settings(max_examples=5 * settings().max_examples)
def test_read_table_accepts_every_plain_table(tmp_path_factory, table, has_header):
    rows, x = table
    names = list("abcde"[: x.shape[1]]) if has_header else []
    data = read_csv_lines(tmp_path_factory, [",".join(row) + "\n" for row in [names, *rows]])
    assert (data.x.tolist(), data.labels) == (x.tolist(), names)


TABLE_FEATURES = (
    "labels",
    "index",
    "years",
    "total",
    "title",
    "units",
    "comment",
    "blank",
    "trailing",
)


@given(
    random_tables(), st.sampled_from(",;\t|"), st.sets(st.sampled_from(TABLE_FEATURES)), st.data()
)
@settings(max_examples=5 * settings().max_examples)
def test_read_table_with_metadata_rows_parses_or_raises(
    tmp_path_factory, table, delimiter, features, data
):
    rows, x = table
    d = x.shape[1]
    names = (
        [str(2020 + j) for j in range(d)] if "years" in features and d > 1 else list("abcde"[:d])
    )
    rows = [names, *rows]
    if "total" in features:
        rows.insert(total_index := data.draw(st.integers(1, len(rows))), list(map(str, x.sum(0))))
    if "labels" in features or "total" in features:
        label = data.draw(st.sampled_from(["SD", "#", "@ home", "# 1", "Max", "a b"]))
        rows = [[label if i == 3 else "site", *row] for i, row in enumerate(rows)]
        if "total" in features:
            rows[total_index][0] = "Total"
    if "index" in features:
        rows = [[str(i) if i else "", *row] for i, row in enumerate(rows)]
    metadata_rows = dict(
        units=(1, ["mm"] * len(rows[0])), title=(0, ["Results"]), blank=(9, ["", ""])
    )
    for feature, (row_index, row) in (metadata_rows | dict(comment=(7, ["# checked"]))).items():
        if feature in features:
            rows.insert(row_index, row)
    line_terminator = delimiter + "\r\n" if "trailing" in features else "\n"
    try:
        parsed = read_csv_lines(
            tmp_path_factory, [delimiter.join(row) + line_terminator for row in rows]
        )
    except ValueError as error:
        assert features & {"labels", "years", "total"} or d == 1, error
    else:
        assert (parsed.x.tolist(), parsed.labels) == (x.tolist(), names)


def test_inspect_reports_every_skipped_line(run_cli):
    assert nd.format_items("line", range(1, 14)).endswith("9, 10 and 3 more")
    read_csv_text("Results\nx,y\nmm,kg\n2,3\n# checked\n4,NA\n\n5,7\n9,1\n")
    run_cli("inspect t.csv")
    for expected_text in "comments: lines 1, 3, 5\n", "excluded: line 6\n", "read 3 rows":
        assert expected_text in run_cli.stderr


def test_dataframe_and_its_csv_give_same_data(run_cli):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(create_height_table(), columns=["x", "y", "z"]).assign(
        id=7, fit=True, kind="a"
    )
    frame["n"] = pandas.array([None, *range(5, 44)], "Int64")
    frame.to_csv("t.csv", index=False)
    assert nd.read_data(frame).compute_fingerprint() == nd.read_data("t.csv").compute_fingerprint()
    assert nd.read_data(frame).labels == ["x", "y", "z", "n"]
    nd.train(frame, "m.pt", columns=["z", "id"], steps=1)
    assert nd.load("m.pt", frame).transform.labels == ["z", "id"]


def test_model_reloads_data_by_stored_column_names(run_cli, monkeypatch):
    read_csv_text("patient_id,x,y,z\n" + format_csv_rows(create_height_table(), "{}7,"))
    with monkeypatch.context() as patch:
        patch.setattr(nd, "is_label_column", lambda cells, name: False)
        nd.train("t.csv", "m.pt", steps=1)
    assert nd.read_data("t.csv").labels == ["x", "y", "z"]
    assert nd.train(None, "m.pt", resume=True, steps=2).data.shape == (4,)
    Path("t.csv").write_text(
        "patient_id,x,y,z\n" + format_csv_rows(create_height_table()[1:], "{}7,")
    )
    run_cli(
        "train --resume --out m.pt", expected_error="or this version reads its rows differently"
    )


@parametrize(
    "values",
    ["4 f r", "25-34 35-44 65+", "1st 2nd 3rd", "1._never 2._married", "4 f NA r", "3 4 5+"],
)
def test_read_table_drops_mostly_non_numeric_categorical_column(run_cli, values):
    rows = zip(values.split() * 20, format_csv_rows(create_height_table()).splitlines())
    assert (
        read_csv_text(
            "k,x,y,z\n" + "".join(f"{category},{line}\n" for category, line in rows)
        ).x.tolist()
        == create_height_table().tolist()
    )


def test_read_table_drops_and_counts_rows_with_missing_cells(run_cli):
    Path("t.csv").write_text("k,x,y\na,NA,NA\n,2,3\nb,4,\nc,-inf,1\nd,5,6\ne,7,0\nf,1,9\n")
    assert nd.read_data("t.csv").x.tolist() == [[2, 3], [5, 6], [7, 0], [1, 9]]
    assert json.loads(run_cli("inspect t.csv --json --columns y"))["examples"] == 5
    assert "2 of 7 rows have a missing cell" in run_cli.stderr


@parametrize(
    "name, template, is_kept",
    [
        ("date", "2024-01-{day:02}", False),
        ("date", "{day:02}.01.2024", False),
        ("date", "{day}-Jan", False),
        ("day", "202401{day:02}", False),
        ("Date", "453{day:02}", False),
        ("month", "20{day:02}-01", False),
        ("time", "10:{day:02}", False),
        ("time", "1/{day}/2024 10:30 PM", False),
        ("record", "48069{group:04}", False),
        ("PATIENTID", "7{day}", False),
        ("subjid", "50{day}.0", False),
        ("wage", "{sometimes}", False),
        ("paid", "7{day}", True),
        ("LIPID", "7{day}", True),
        ("start", "170000{day:04}", True),
        ("timestamp", "170000{group:04}", True),
        ("created_at", "170000{group:04}", True),
        ("price", "480{group:03}", True),
        ("mass", "2.{day:03}", True),
    ],
)
def test_read_table_drops_and_names_dates_identifiers_and_sparse_columns(
    run_cli, name, template, is_kept
):
    lines = format_csv_rows(create_height_table(24)).splitlines()
    cells = [
        template.format(day=i, group=i // 3, sometimes=i if i % 5 > 1 else "") for i in range(2, 26)
    ]
    data = read_csv_text(f"x,y,z,{name}\n" + "".join(map("{},{}\n".format, lines, cells)))
    assert data.x.shape == (24, 3 + is_kept)
    run_cli("inspect t.csv")
    assert (f"dropped column '{name}'" in run_cli.stderr) != is_kept


SUMMARY_ROWS = {
    "Total": np.sum,
    "Mean": np.mean,
    "all_averages": np.mean,
    "median": np.median,
    "SD": partial(np.std, ddof=1),
    "Std. dev.": np.std,
    "Variance": partial(np.var, ddof=1),
    "SEM": lambda x, axis: x.std(axis, ddof=1) / len(x) ** 0.5,
    "Min": np.min,
    "Max": np.max,
    "N": lambda x, axis: np.isfinite(x).sum(axis),
}


@parametrize("label", SUMMARY_ROWS)
@parametrize("index", [0, 17, 40])
def test_summary_row_is_judged_by_label_and_values_at_any_position(run_cli, label, index):
    def read_with_row(values):
        lines = format_csv_rows(x, "g{},").splitlines(keepends=True)
        lines.insert(index, format_csv_rows(values[None].round(1), f"{label},"))
        return read_csv_text("k,x,y,z\n" + "".join(lines))

    x = create_height_table()
    with pytest.raises(ValueError, match=f"row {index + 2} looks like a total"):
        read_with_row(SUMMARY_ROWS[label](x, axis=0))
    if label in ("Total", "SD", "Max"):  # outdated, but unlike any example
        with pytest.raises(ValueError, match="looks like a total"):
            read_with_row(1.15 * SUMMARY_ROWS[label](x, axis=0))
    assert len(read_with_row(x.mean(0) + [5, -7, 4]).x) == 41  # a company, a state or a person


def test_exact_sum_needs_no_label_even_if_it_is_not_large(run_cli):
    x = default_rng(0).normal(0, 10, (30, 2)).round(1)
    with pytest.raises(ValueError, match="row 32 looks like a total"):
        read_csv_text("x,y\n" + format_csv_rows(np.r_[x, [x.sum(0)]]))


def test_company_named_total_may_equal_one_of_two_means(run_cli):
    x = create_height_table()[:, :2]
    company = format_csv_rows(x.mean(0, keepdims=True).round(1) + [0, 4], "Total,")
    assert len(read_csv_text("k,x,y\n" + format_csv_rows(x, "g{},") + company).x) == 41


def test_subtotals_are_rejected_and_category_named_as_statistic_is_not(run_cli):
    x = create_height_table()
    groups = [
        format_csv_rows(rows, "g{},") + format_csv_rows(rows.sum(0)[None], "Group total,")
        for rows in np.split(x, [3, 9])
    ]
    with pytest.raises(ValueError, match="row 5 looks like a total"):
        read_csv_text("k,x,y,z\n" + "".join(groups))
    x[7] = x[20:].max(0)
    text = format_csv_rows(x[:20], "max,") + format_csv_rows(x[20:], "other,")
    assert len(read_csv_text("k,x,y,z\n" + text).x) == 40


def test_cells_may_be_very_long_or_hold_unicode_line_separators(run_cli):
    assert read_csv_text(f"k,x\n{'a' * 200_000},2.5\nb,4.5\n").x.tolist() == [[2.5], [4.5]]
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(dict(k=["a\u2028b", "c\x0bd\re"], x=[2.5, 4.5]))
    assert nd.read_data(frame).x.tolist() == [[2.5], [4.5]]


def test_sample_writes_utf8_column_names_in_any_locale(run_cli, monkeypatch):
    read_csv_text("σ,Δt\n" + format_csv_rows(create_height_table(d=2)))
    nd.train("t.csv", "m.pt", steps=1)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert nd.main(["sample", "m.pt"]) == 0 and sys.stdout.buffer.getvalue().startswith(
        "σ,Δt".encode()
    )


@parametrize(
    "text, message",
    [
        ("x,y\n2,3\n1_2,1\n5,6\n", "column x: '1_2'.* in row 3"),
        ("x,y\n2,3\n1e999,1\n5,6\n", "column x: '1e999'.* in row 3"),
        ("x,y,z\n" + "NA,3,2\n4,NA,2\n5,7,NA\n" * 2, "column .: .* missing .* --columns=.$"),
        ("x,y\n" + "2.5,0\n4.5,1\n" * 9 + "3.5,l\n", "column y: 'l'.* in row 20"),
        ("x,y\n" + "2.5,$5\n4.5,$10\n" * 9, r"column y: '\$5'.* in row 2"),
        ("x,y\n" + "2.5,5 kg\n4.5,1.5 kg\n" * 9, "column y: '5 kg'.* in row 2"),
        ("a b,$y,z\n2.5,$4,2\n4.5,$1,7\n", "fix it, or pass --columns='a b,z'$"),
        ("x;y\n1.753;2\n2.667;4\n", "column x: 1.753 could be thousands"),
        ("1990,1991,1993\n1995,7,3\n6,2010,4\n", "row 1 could be a header or data"),
        ("x,y\n2,3\n5,6\nthe end\n", "column x: 'the end'.* in row 4"),
        ("x,y\n2 kg,3\n4 kg,1\n", "column x: '2 kg'.* in row 2"),
        ("x,y\n$ 2.5,3\n$ 4,1\n", r"column x: '\$ 2.5'.* in row 2"),
        ("x y\n2.5D+00 3\n4.0D+00 1\n", "column x: '2.5D.* in row 2"),
        ("x;y\n1,500;3\n2,250;1\n", "column x: '1,500'.* in row 2"),
        ("x,y\n2,3\n4,1,7\n" + "5,6\n" * 40, "row 3 has 3 cells"),
        ("k,x\na,2\nb,3\nTotal:,5\n", "row 4 looks like a total"),
        ("k,x\na,2\nb,3\nMean,2.5\nSD,0.7\n", "row 4 looks like a total or other summary"),
        ("k,x\nMin,2\na,2\nb,3\n", "row 2 looks like a total or other summary"),
        ("x;y\n1.753;2\n667;4\n", "1.753 could be thousands"),
        ("x,y\n2,434,1,716\n2,803,2,398\n", "2 names for 4 columns"),
        ("x y\n7 228 4.5\n1 553 2.5\n", "2 names for 3 columns"),
        ("k,x\na,2 434\nb,1 111\n", "no rows of numbers"),
        ("x,y\n$4,$1\n4,5\n3,6\n", "column x: .* in row 2"),
        ("k,x\n@ home,2\nb,3\n", "row 2 could be a comment or data"),
        ("400,450,500\n0.5,2.5,1.5\n1.5,3.5,0.5\n", "row 1 could be a header or data"),
        ("land,2020\na,1.5\nb,2.5\n", "row 1 could be a header or data"),
        ("1990,1995\n5,7\n6,3\n", "row 1 could be a header or data"),
        ("1990.0,1990.0,2150.0\n5,7,1\n6,3,2\n", "row 1 could be a header or data"),
        ("1990,1995,2000\n5,7,NA\n6,3,NA\n", "row 1 could be a header or data"),
        ("x;y\n0,5;500\n2,25;1.082\n", "column y: '1.082'.* in row 3"),
        ("x\n7,5\n2,25\n", "any commas or spaces within numbers"),
        (
            "Results\n3,1.5\n7,2.5\n2,0.5\n",
            "row 1 has 1 names for 2 columns: remove it if it is a title",
        ),
        ('x,y,note\n1.5,2,a\n2.5,3,"big\n3.5,4,b\n', "stray quote"),
        ("body mass y\n2.5 3\n4.5 1\n", "row 1 has 3 names for 2 columns: quote any"),
        ("mass, kg,y\n2.5,3\n4.5,1\n", "row 1 has 3 names for 2 columns"),
        ("Operator,Jane\n\nx,y\n2.5,3\n4.5,1\n", "lines 1, 3 could each be the header"),
        ("x,y\n", "no rows of numbers"),
        ("id,k\n7,a\n9,b\n", "no column of numbers"),
        ("x,é\n1,2\n", "UTF-8"),
    ],
)
def test_invalid_table_error_reports_location(run_cli, text, message):
    Path("t.csv").write_bytes(text.encode("latin-1"))
    run_cli("inspect t.csv", expected_error=message)


def test_columns_option_selects_by_name_and_names_round_trip(run_cli):
    Path("t.csv").write_text(format_table("id,=x,y\n", "{i},{x},{y}\n"))
    run_cli("train --data t.csv --steps 2 --columns y,=x")
    run_cli("sample -n 3 --out s.tsv")
    assert re.fullmatch(r"y\t'=x\n(-?\d\.\d\d\t\d\.\d\d\d\n){3}", Path("s.tsv").read_text())
    run_cli("inspect t.csv")
    assert "dropped column 'id'" in run_cli.stderr and "kept columns: =x, y" in run_cli.stderr
    run_cli("inspect t.csv --out t.npy")
    run_cli("inspect t.npy --out t.npy --force", expected_error="it is the data")
    run_cli("inspect t.npy --columns x", expected_error="only to tables")
    assert (nd.read_data("s.tsv").x == nd.load("runs/001.pt").sample(3)).all()
    run_cli("sample --out ./t.csv --force", expected_error="it is the data")
    run_cli("inspect t.csv --columns z", expected_error="'z' is not exactly one of the columns")


def test_inspect_statistics_are_exact_for_float32_with_large_offset(run_cli):
    np.save("x.npy", np.tile(np.float32([[1e6 - 1, 0], [1e6 + 1, 0]]), (50_000, 1)))
    statistics = json.loads(run_cli("inspect x.npy --json"))
    assert (statistics["mean"], statistics["std"]) == ([1e6, 0], [1, 0])


@parametrize(
    "array, message",
    [
        (np.array([[1, 2], [np.nan, 3]]), "NaN or infinity, first at index 1"),
        (np.array([[1, 2], [-1e39, 3]]), "too large for float32"),
        (np.zeros((0, 2)), "empty"),
        (np.zeros(5), r"shape \(5,\)"),
        (np.zeros((5, 4, 4)), "shape"),
        (np.ones((5, 2)), "two different examples"),
        (np.ones((5, 4, 2)), "two different examples"),
        (np.zeros((2, 5000)), "limit is 4096"),
        (np.zeros((2, 1025, 3)), "limit is 1024"),
        (np.zeros((5, 2, 3)), "shape"),
        (np.arange(5.0)[:, None, None] + np.zeros((4, 2)), "single point"),
        (np.array([["a"]]), "real numbers"),
        (np.array([[None]]), "not an array of numbers"),
    ],
)
def test_train_rejects_invalid_arrays(run_cli, array, message):
    np.save("x.npy", array)
    run_cli("train --data x.npy", expected_error=message)
    assert not nd.find_newest_run()


@contextmanager
def run_server(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def test_polymer_is_downloaded_verified_and_cached(run_cli, tmp_path, monkeypatch):
    np.savez("p.npz", arr=create_random_walks())
    checksum = hashlib.sha256(Path("p.npz").read_bytes()).hexdigest()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with run_server(HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)) as port:
        monkeypatch.setattr(nd, "POLYMER_URL", f"http://127.0.0.1:{port}/p.npz")
        run_cli("inspect polymer", expected_error="invalid hash")
        monkeypatch.setattr(nd, "POLYMER_SHA256", checksum)
        run_cli("inspect polymer")
    assert json.loads(run_cli("inspect polymer --json"))["shape"] == [6, 2]
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    run_cli("inspect polymer", expected_error="get http://127.0.0.1.* and pass it as --data")


def test_trajectory_validation_split_uses_contiguous_blocks():
    validation_mask = nd.read_data(create_random_walks(1000)).is_validation
    assert validation_mask.sum() == 100 and (np.diff(validation_mask.astype(int)) == 1).sum() == 5
    assert not nd.read_data(create_random_walks(20)).is_validation.any()


def test_toy_datasets_have_expected_geometry():
    circles, moons, spiral = (
        nd.toy_points(name) @ [1, 1j] for name in ("circles", "moons", "spiral")
    )
    assert_close(
        [abs(circles[::2]).mean(), abs(circles[1::2]).mean(), abs(circles.mean())],
        [1, 0.8, 0],
        0.03,
    )
    assert_close([abs(moons[1::2]).mean(), abs(moons[::2] - 1 - 0.5j).mean()], 1, 0.01)
    assert abs(moons[1::2].mean() - 2j / np.pi) < 0.06
    assert abs(moons[::2].mean() - (1 + 0.5j - 2j / np.pi)) < 0.06
    revolutions = (abs(spiral) - 0.2) / 0.75  # the radius grows by 0.75 in each of 2 revolutions
    assert abs(np.median(np.angle(spiral / np.exp(2j * np.pi * revolutions)))) < 0.05
    assert_close(np.quantile(revolutions, [0.25, 0.81]), [1, 1.8], 0.04)
    x = torch.tensor(nd.generate_helix_bundles().x).view(-1, 3, 8, 4, 3)
    assert_close(nd.compute_norm(x.diff(dim=3)).mean((0, 1, 2)), [1.46, 1.52, 1.23], 0.02)
    assert_close(nd.compute_norm(x[:, :, 1:, 0] - x[:, :, :-1, 2]).mean(), 1.33, 0.02)
    centers = x.mean((0, 2, 3))
    assert_close(nd.compute_norm(centers - centers.roll(1, 0)), 5.8 * 3**0.5, 0.02)
    assert abs(centers[:, 2]).max() < 0.5
    assert_close(centers[0, :2], [5.8, 0], 0.1)


@parametrize("unit", [1, 1e-10])
def test_bond_detection_is_invariant_to_bead_order_and_unit(unit):
    order = default_rng(0).permutation(6)
    bonds = nd.read_data(unit * create_random_walks()[:, order]).topology.bonds
    assert abs(np.diff(order[bonds])).tolist() == [[1]] * 5


def create_chain_pairs(n=400, bead_count=5, d=3):
    """Return two chains of unit bonds, with centers 3 apart in half the frames and otherwise 10."""
    x = nd.centre(torch.tensor(create_random_walks(2 * n, bead_count, d))).view(n, 2, bead_count, d)
    separation = torch.tensor([3, 10]).repeat(n // 2)[:, None]
    x[:, 1] += (separation * nn.functional.normalize(randn(1, n, d)))[:, None]
    return x.flatten(1, 2).numpy()


def test_chains_are_detected_reported_and_default_to_multiscale(run_cli):
    np.save("x.npy", create_chain_pairs())
    statistics = json.loads(run_cli("inspect x.npy --json"))
    assert (statistics["chains"], statistics["bonds"]) == ([5, 5], 8)
    model = nd.train("x.npy", steps=1, width=8)
    assert model.config.method == "multiscale"
    animation = nd.create_animation(model)
    assert (
        animation.chain[:10].tolist() == [0] * 5 + [1] * 5
        and [4, 5] not in animation.bonds.tolist()
    )
    assert model.data.create_config({"network": "mlp"}).method == "edm"
    assert model.data.create_config({"network": "structure"}) == model.data.create_config({})
    assert nd.read_data(create_chain_pairs(d=2)).create_config({}).method == "edm"
    # The beads of each chain are not contiguous here.
    interleaved = nd.read_data(create_chain_pairs()[:, [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]])
    assert (interleaved.topology.counts[0], len(interleaved.topology.bonds)) == (1, 8)


@parametrize("d", [2, 3])
def test_bond_detection_splits_at_variable_link_but_not_in_gaussian_chain(d):
    steps = default_rng(0).normal(size=(5000, 12, d))
    assert nd.read_data(steps.cumsum(1)).topology.counts[0] == 1
    unit_steps = steps / np.linalg.norm(steps, axis=2, keepdims=True)
    unit_steps[:, 7] = 0.8 * steps[:, 7]
    assert nd.read_data(unit_steps.cumsum(1)).topology.chain.bincount().tolist() == [7, 5]


@parametrize(
    "x", [create_random_walks(400, 8, 3), create_chain_pairs()], ids=["one chain", "two chains"]
)
def test_frames_split_by_periodic_boundary_are_rejected(run_cli, x):
    x = x.copy()
    x[17::12, 2:4, 0] += 6
    np.save("x.npy", x)
    for command in "inspect x.npy", "train --data x.npy":
        run_cli(
            command, expected_error=r"frame 18 has a broken bond \(32 of 400 frames do\).* unwrap"
        )


def test_chain_repeatedly_broken_at_same_bond_is_rejected():
    x = create_random_walks(200, 12, 3)
    x[190:, 6:] += 30
    with pytest.raises(ValueError, match="frame 191 has a broken bond"):
        nd.train(x)


# ---- structure files -----------------------------------------------------------------------------


def format_pdb(chain_ids="A", residue_count=10, frame=0, edit=lambda atom: atom):
    """Format helices as PDB text.

    `edit` maps [name, residue, chain, number, x] to a replacement, or to a falsy value to drop it.
    """
    data, lines = nd.generate_helix_bundles(frame + 1, len(chain_ids), residue_count), []
    for (chain, number, _, name, _), x in zip(data.labels, data.x[frame]):
        if atom := edit([name, "ALA", chain_ids[ord(chain) - 65], int(number), x]):
            lines.append("ATOM      1  {:<3} {:<4}{}{:4}    ".format(*atom[:4]))
            lines.append("{:8.3f}{:8.3f}{:8.3f}  1.00  0.00\n".format(*atom[4]))
    return "".join(lines)


@pytest.fixture
def read_pdb(tmp_path):
    pytest.importorskip("gemmi")

    def read_pdb(*frames, **options):
        (tmp_path / "x.PDB.gz").write_bytes(gzip.compress("END\n".join(frames).encode()))
        return nd.read_data(tmp_path / "x.PDB.gz", **options)

    return read_pdb


def format_structures(data, file_format):
    transform = data.create_transform(nd.Config())
    nd.write_structures(text := io.StringIO(), data.x, transform, file_format)
    return text.getvalue()


def test_windows_never_span_chain_break(read_pdb):
    assert len(read_pdb(format_pdb(), residues=4).is_validation) == 7
    assert (
        len(read_pdb(format_pdb(edit=lambda a: a[3] != 5 and a), residues=4).is_validation) == 1 + 2
    )
    assert (
        len(
            read_pdb(
                format_pdb(edit=lambda a: (a[0], a[3]) != ("O", 5) and a), residues=4
            ).is_validation
        )
        == 1 + 2
    )
    assert read_pdb(format_pdb(edit=lambda a: a[0] == "CA" and a), residues=4).shape == (4, 3)
    with pytest.raises(ValueError, match="longest unbroken run has 10 residues"):
        read_pdb(format_pdb())


def test_read_pdb_keeps_only_protein_regardless_of_residue_name(read_pdb):
    non_protein = "HETATM    1 CA    CA A  11       0.000   0.000   0.000\n"
    non_protein += "ATOM      1  OW  SOL A  12       0.000   0.000   0.000\n"
    text = format_pdb(edit=lambda a: [a[0], "HIE", *a[2:]]) + non_protein
    assert (
        read_pdb(text, residues=10).draw_examples(1)
        == read_pdb(format_pdb(), residues=10).draw_examples(1)
    ).all()
    with pytest.raises(ValueError, match="no protein"):
        read_pdb(non_protein)


def test_window_pairs_are_exactly_those_in_contact(read_pdb):
    text = format_pdb("ABC", 12, edit=lambda a: [*a[:4], a[4] * [0.8, 0.8, 1]])
    ca = torch.tensor(read_pdb(text, residues=6)[:][:, 1::4])
    contacts = (torch.cdist(ca[:, None], ca) < 8).sum((2, 3))
    chain = torch.arange(21) // 7
    expected = ((contacts >= 10) & (chain[:, None] < chain)).sum()
    pairs = torch.tensor(read_pdb(text, residues=6, chains=2).draw_examples()[:, 1::4])
    assert 0 < len(pairs) == expected
    assert ((torch.cdist(pairs[:, :6], pairs[:, 6:]) < 8).sum((1, 2)) >= 10).all()


def test_ensemble_keeps_atoms_common_to_all_models(read_pdb):
    data = read_pdb(
        format_pdb("AB"), format_pdb("AB", frame=1, edit=lambda a: a[::3] != ["O", 2] and a)
    )
    topology = data.topology
    assert data.x.shape == (2, 78, 3)
    assert len(topology.bonds) == 76 and topology.atom_counts[:3].tolist() == [4, 3, 4]


def convert_chains_to_segments(text):
    return "".join(f"{line[:21]} {line[22:]}      PRO{line[21]}\n" for line in text.splitlines())


@parametrize(
    "text, chain_count",
    [
        ("MODEL        1\n" + format_pdb("AB") + "ENDMDL\n", 2),  # every model has serial number 1
        (
            format_pdb("  ").replace(
                "\nATOM      1  N   ALA     1", "\nTER\nATOM      1  N   ALA     1"
            ),
            2,
        ),
        (convert_chains_to_segments(format_pdb("AB")), 2),
        (format_pdb(" ", 20, edit=lambda a: [a[0], "LYSH" if a[3] == 4 else "ALA", *a[2:]]), 1),
        # CA is left-justified, like the atom name of calcium.
        (format_pdb(residue_count=20).replace("  CA  ", " CA   "), 1),
        (
            format_pdb(residue_count=20)
            + "ATOM      1 HG   ALA A  20       0.000   0.000   0.000\n",
            1,
        ),
    ],
    ids=["model-numbers", "ter", "segments", "four-letter-name", "left-justified", "hydrogen"],
)
def test_read_pdb_parses_simulation_tool_variants(read_pdb, text, chain_count):
    data = read_pdb(text, text)
    assert data.x.shape == (2, 80, 3) and len({label.chain for label in data.labels}) == chain_count
    assert {label.element for label in data.labels} == {"N", "C", "O"}


@parametrize(
    "frames, message",
    [
        ([format_pdb(" ") + format_pdb(" ")], "residue 1 repeats"),
        ([format_pdb(" ") + format_pdb(" ").replace("ALA", "GLY")], "residue 1 repeats"),
        (
            [format_pdb(), format_pdb(edit=lambda a: [*a[:4], a[4] + [30 * (a[3] > 5), 0, 0]])],
            "unwrap",
        ),
        ([format_pdb(), format_pdb(), format_pdb(residue_count=7)], "model 3 .* truncated"),
        ([format_pdb(edit=lambda a: [*a[:4], a[4] / 10])] * 2, "nanometers"),
        ([format_pdb(), format_pdb(edit=lambda a: a[0] == "CA" and a)], "do not share most"),
        (
            [
                format_pdb(),
                format_pdb(edit=lambda a: [*a[:4], a[4] * (math.nan if a[3] == 10 else 1)]),
            ],
            "not numbers",
        ),
        (
            [
                format_pdb(
                    residue_count=1025, edit=lambda a: a[0] == "CA" and [*a[:4], a[4] / [1, 1, 1.1]]
                )
            ]
            * 2,
            "exceeds the limit",
        ),
        ([format_pdb(edit=lambda a: a[0] != "O" and a)], "no residue has all"),
        ([format_pdb().replace(" O  ", " C  ")], "residue 1 repeats"),
        ([format_pdb()[:30] + "********" + format_pdb()[38:]], "too large"),
        (
            [format_pdb(edit=lambda a: [*a[:4], a[4] * (math.nan if a[3] == 10 else 1)])],
            "not numbers",
        ),
        (["nothing"], "no atoms|no protein"),
    ],
)
def test_invalid_simulation_file_error_reports_cause(read_pdb, frames, message):
    with pytest.raises(ValueError, match=message):
        read_pdb(*frames)


def test_capped_dipeptide_keeps_caps_and_torsions(read_pdb):
    def add_caps(atom):
        name, _, chain, number, x = atom
        if (number, name) not in [(1, "N"), (3, "C"), (3, "O")]:
            name = "CH3" if name == "CA" and number != 2 else name
            return [name, ["ACE", "ALA", "NME"][number - 1], chain, number, x]

    data = read_pdb(*(format_pdb(residue_count=3, frame=i, edit=add_caps) for i in range(3)))
    assert [label.residue for label in data.labels] == ["ACE"] * 3 + ["ALA"] * 4 + ["NME"] * 2
    observables = nd.compute_geometry(nd.new_model(data, {}).transform, data.x)
    assert_close(
        np.degrees([observables["phi"].mean(), observables["psi"].mean()]), [-62, -42], 0.12
    )
    assert (
        format_structures(data, nd.PDB_TEMPLATES).count("TER") == 3
        and read_pdb(format_structures(data, nd.PDB_TEMPLATES)).labels == data.labels
    )


def test_single_residue_has_finite_length_unit(read_pdb):
    data = read_pdb(*(format_pdb(residue_count=1, frame=i) for i in range(3)))
    assert 0 < nd.new_model(data, {}).transform.length_scale < 10


def test_read_directory_skips_invalid_files_and_splits_validation_by_entry(
    read_pdb, tmp_path, capsys
):
    for i in range(6):
        (tmp_path / f"{i}.pdb").write_text(format_pdb(residue_count=15, frame=i))
    (tmp_path / "bad.cif").write_text("nonsense")
    assert nd.read_data(tmp_path, residues=4).is_validation.tolist() == [False] * 60 + [True] * 12
    assert "skipped file bad.cif" in capsys.readouterr().err


def test_bonds_depend_on_elements_and_ca_trace_is_bonded_sequentially(read_pdb):
    labels = [nd.AtomLabel("A", "1", "CYS", name, name[0]) for name in ("CB", "SG", "S2", "O")]
    distances = nd.compute_distances(torch.tensor([0, 1.8, 3.85, -2])[:, None])
    assert nd.infer_topology(distances, labels).bonds.tolist() == [[0, 1], [1, 2]]
    data = read_pdb(*[format_pdb("AB", 3, edit=lambda a: a[0] == "CA" and a)] * 2)
    assert data.topology.bonds.tolist() == [[0, 1], [1, 2], [3, 4], [4, 5]]


def test_inspect_reports_used_and_skipped_structure_files(read_pdb, run_cli):
    Path("d").mkdir()
    run_cli("inspect d", expected_error="no usable")
    Path("d/a.pdb").write_text(format_pdb())
    Path("d/b.pdb").write_text(format_pdb(frame=1))
    Path("d/ca.pdb").write_text(format_pdb(edit=lambda a: a[0] == "CA" and a))
    Path("d/notes.txt").write_text(format_pdb())
    Path("d/empty.cif").write_text("data_x")
    assert "examples: 2" in run_cli("inspect d --residues 10")
    for expected_text in (
        "ca.pdb: it has only CA",
        "notes.txt: it is not",
        "empty.cif: it has no atoms",
        "files: 2, residues: 20",
    ):
        assert expected_text in run_cli.stderr
    assert_close(
        nd.read_data("d", residues=10)[:][1], nd.generate_helix_bundles(2, 1, 10).x[1], 1e-3
    )
    run_cli("inspect d --residues 4 --chains 2", expected_error="no usable")
    assert "skipped files a.pdb, b.pdb, ca.pdb: it has no two chains" in run_cli.stderr
    run_cli("inspect d --residues 3", expected_error="from 4")
    run_cli("inspect d --residues 513 --chains 2", expected_error="limit of 512")
    run_cli("inspect d/a.pdb --residues 4 --chains 2", expected_error="no two chains")
    Path("e.pdb").write_text(
        "END\n".join([format_pdb("AB"), format_pdb("AB", edit=lambda a: a[::3] != ["O", 2] and a)])
    )
    run_cli("inspect e.pdb")
    assert "models: 2, chains: 2, residues: 20" in run_cli.stderr and "78 of 80" in run_cli.stderr


@parametrize("suffix", ["pdb", "cif"])
@parametrize(
    "chain_ids, residue_numbers, residue_name",
    [
        ("ABC", [1, 2, 3, 4], "GLY"),
        ("ABA", [-1, 0, 1, "1A"], "HYP"),  # a chain ID recurs, as for a ligand
        (["", "B", "C"], [7, 8, 9, 10], "{x}"),
    ],
)
def test_structures_round_trip_through_file(
    read_pdb, run_cli, suffix, chain_ids, residue_numbers, residue_name
):
    data = nd.generate_helix_bundles(3, 3, 4)
    names = chain_ids, residue_numbers, [101, 102, 103, 104]
    data.labels = [
        nd.AtomLabel(
            chain_ids[chain_index],
            str(names[1 + chain_index // 2][residue_index]),
            residue_name,
            name,
            name[0],
        )
        for chain_index, residue_index, name in product(range(3), range(4), nd.BACKBONE)
    ]
    Path(f"x.{suffix}").write_text(
        format_structures(data, getattr(nd, f"{suffix.upper()}_TEMPLATES"))
    )
    reloaded = nd.read_data(f"x.{suffix}")
    assert_close(reloaded.x, data.x, 1e-3)
    assert reloaded.labels == data.labels
    if suffix == "cif":
        assert nd.read_models(Path("x.cif"))[0][1][0].subchain == "B"
    train_small_model("chains").save("m.pt")
    run_cli(f"sample m.pt -n 2 --steps 2 --out s.{suffix}")
    assert len(nd.read_models(Path(f"s.{suffix}"))) == 2


def test_written_topology_is_independent_of_coordinates(read_pdb):
    import gemmi

    data = read_pdb(
        *(format_pdb(residue_count=6, frame=i, edit=lambda a: a[3] != 4 and a) for i in range(2))
    )
    data.labels[4:8] = [label._replace(residue="HYP") for label in data.labels[4:8]]
    transform = data.create_transform(nd.Config())
    # Add a head-to-tail bond.
    transform.topology.bonds = torch.cat([transform.topology.bonds, torch.tensor([[0, 18]])])
    nd.write_structures(text := io.StringIO(), 9 * data.x, transform, nd.PDB_TEMPLATES)
    lines = text.getvalue().splitlines()
    # TER records mark the chain break and the chain end.
    assert [i for i, line in enumerate(lines[:24]) if line == "TER   "] == [13, 22]
    assert lines[2][:30] == "ATOM      2  CA  ALA A   1    " and "CRYST1" not in text.getvalue()
    conect_bonds = {
        tuple(map(int, line.split()[1:])) for line in lines if line.startswith("CONECT")
    }
    assert {(i, j) for i, j in conect_bonds if i < j} == {
        (3, 5),
        (5, 6),
        (6, 7),
        (7, 8),
        (7, 9),
        (1, 19),
    }
    nd.write_structures(text := io.StringIO(), 9 * data.x, transform, nd.CIF_TEMPLATES)
    structure = gemmi.read_structure_string(text.getvalue(), format=gemmi.CoorFormat.Mmcif)
    model = structure[0]
    assert [(residue.subchain, residue.label_seq) for residue in model[0]] == [
        ("1", 1),
        ("1", 2),
        ("1", 3),
        ("2", 5),
        ("2", 6),
    ]
    links = [
        [
            model.find_cra(partner).atom.serial % 10_000
            for partner in (connection.partner1, connection.partner2)
        ]
        for connection in structure.connections
    ]
    assert {*map(tuple, links)} == {(i, j) for i, j in conect_bonds if i < j}


def test_mmcif_bonds_use_author_residue_numbers(read_pdb):
    """MDTraj looks up a bond's label numbers among the author numbers."""

    def edit(atom):
        name, _, chain, number, position = atom
        return [name, "HYP", chain, number + 10, position]

    data = read_pdb(*(format_pdb(residue_count=2, frame=i, edit=edit) for i in range(2)))
    assert '"A" 11 "HYP" "C" "A" 11 ? "A" 12' in format_structures(data, nd.CIF_TEMPLATES)


def test_atom_of_later_alternate_location_is_dropped(read_pdb):
    lines = format_pdb().splitlines(keepends=True)
    for i, altloc in (1, "A"), (3, "B"):
        lines[i] = lines[i][:16] + altloc + lines[i][17:]
    data = read_pdb(*["".join(lines)] * 2)
    assert [label.name for label in data.labels[:4]] == ["N", "CA", "C", "N"]


def test_unsupported_structure_files_report_cause(read_pdb, run_cli):
    Path("a.pdb1").write_text("END\n".join([format_pdb()] * 2))
    run_cli("inspect a.pdb1", expected_error="copies of an assembly")
    Path("a.cif").write_text("data_x\nloop_\n_atom_site.id\n_atom_site.label_alt_id\n1 .\n")
    run_cli("inspect a.cif", expected_error="lacks the column _atom_site.type_symbol")
    Path("a.XTC").write_bytes(b"\x00\x00\x07\xcb")
    run_cli("inspect a.XTC", expected_error="binary trajectory: .* mdtraj.load")


def test_written_bonds_include_ca_traces_disulfides_and_insertion_codes(read_pdb):
    import gemmi

    bead_count = read_pdb(
        *(format_pdb(residue_count=4, frame=i, edit=lambda a: a[0] == "CA" and a) for i in range(2))
    )
    assert format_structures(bead_count, nd.PDB_TEMPLATES).count("CONECT") == 2 * 3
    labels = [
        nd.AtomLabel("A", n, "CYS", name, name[0]) for n in ("1", "1A") for name in ("CB", "SG")
    ]
    x = np.array([0, 1.8, 5.6, 3.8])[:, None] * [1, 0, 0] + 0.01 * create_random_walks(2, 4, 3)
    text = format_structures(nd.AtomData(x, np.zeros(2, bool), labels), nd.CIF_TEMPLATES)
    (bond,) = gemmi.read_structure_string(text, format=gemmi.CoorFormat.Mmcif).connections
    assert (bond.type, str(bond.partner2.res_id.seqid)) == (gemmi.ConnectionType.Disulf, "1A")
    assert text.count("#\nloop_") == 2


@parametrize("label", [("ABCD", "1", "GLY"), ("A", "10000", "GLY"), ("A", "1", "A1XYZ")])
def test_pdb_field_overflow_is_rejected_before_sampling(read_pdb, run_cli, monkeypatch, label):
    data = nd.generate_helix_bundles(3, 1, 1)
    data.labels = [nd.AtomLabel(*label, atom.name, atom.element) for atom in data.labels]
    nd.new_model(data, dict(width=8)).save("m.pt")
    run_cli("sample m.pt -n 2 --steps 2 --out s.cif")
    chain = (structure := nd.read_models(Path("s.cif")))[0][0]
    assert (chain.name, str(chain[0].seqid), chain[0].name, len(structure)) == (*label, 2)
    monkeypatch.delattr(nd.Model, "sample")
    run_cli("sample m.pt --out s.pdb", expected_error="too long for PDB: use .cif")
    run_cli("sample m.pt -n 10000 --out s.pdb", expected_error="holds 9999 models")


def test_read_pdb_accepts_long_side_chain_and_terminal_oxygen_alias(read_pdb):
    def format_frame(i):
        lines = format_pdb(residue_count=4, frame=i).splitlines(keepends=True)
        x = nd.generate_helix_bundles(i + 1, 1, 4).x[i, 1]
        side_chain = [
            f"{lines[1][:13]}C{k:<2}{lines[1][16:30]}{x[0] + 1.5 * k:8.3f}{lines[1][38:]}"
            for k in range(1, 15)
        ]
        return "".join(lines[:4] + side_chain + lines[4:])

    assert read_pdb(format_frame(0), format_frame(1)).shape == (30, 3)
    renamed = format_pdb(
        residue_count=4, edit=lambda a: ["OT1" if a[::3] == ["O", 4] else a[0], *a[1:]]
    )
    assert (
        read_pdb(renamed, residues=4).draw_examples()
        == read_pdb(format_pdb(residue_count=4), residues=4).draw_examples()
    ).all()


@pytest.fixture
def data_directory():
    pytest.importorskip("gemmi")
    return Path(os.getenv("NANODIFF_DATA") or pytest.skip("NANODIFF_DATA is not set"))


@parametrize(
    "name, chain_count, residue_count",
    [
        ("1l2y.pdb.gz", 1, 20),
        ("1as5.cif.gz", 1, 24 + 1),  # caps count as residues
        ("2jo4.pdb.gz", 4, 80 + 8),
        ("2k39_ca.pdb.gz", 1, 76),
        ("fs_peptide.pdb.gz", 1, 21 + 2),
        ("1orc.pdb", 1, 64),
        ("1a8o.pdb", 1, 70),
        ("1a8o.cif", 1, 70),
        ("1bhl.pdb", 1, 135),
        ("1ckb.pdb", 2, 65),
        ("1ajj.pdb", 1, 37),
        ("1o1z.pdb", 1, 226),
        ("2n0n_m1.pdb", 1, 11 + 1),
        ("1lcd.pdb", 1, 51),
        ("1gdr.ent", 1, 105),
        ("1lzh.pdb.gz", 2, 258),
        ("1hh0_4char.cif.gz", 1, 46),
        ("gromacs_bace.pdb", 1, 78),
    ],
)
def test_real_files_have_expected_chain_and_residue_counts(
    data_directory, name, chain_count, residue_count
):
    models = nd.read_models(path := next(data_directory.glob(f"*/{name}")))
    protein = nd.read_protein(models[0])
    assert (len({key[0] for key in protein}), len(protein)) == (chain_count, residue_count)
    assert nd.read_data(path, **{} if len(models) > 1 else {"residues": 8}).kind == "structures"


def test_real_edge_case_files_parse_or_raise(data_directory):
    assert_close(
        *(
            nd.read_data(data_directory / f"awkward/1a8o.{suffix}").draw_examples()
            for suffix in ("pdb", "cif")
        )
    )
    assert len(nd.read_data(data_directory / "awkward/1bhl.pdb").is_validation) == 135 - 2 * 31
    messages = {"1bna.pdb": "DNA", "2n0n_m1.pdb": "has 11", "gromacs_bace.pdb": "has 26"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            nd.read_data(data_directory / "awkward" / name)


def test_real_dinosaur_is_learned_without_memorization(data_directory):
    model = nd.train(data_directory / "points/dino.tsv", width=48, depth=3, steps=300)
    nearest_distances = torch.cdist(
        torch.tensor(model.sample(1000)), torch.tensor(model.data.x)
    ).amin(1)
    # The data points are about 2.6 apart.
    assert nearest_distances.median() > 0.6 and nearest_distances.quantile(0.95) < 4


# ---- training and sampling -----------------------------------------------------------------------


def test_usage_example_learns_ring(run_cli):
    x = execute_code(
        extract_code_block((ROOT_DIRECTORY / "docs/usage.md").read_text("utf-8"), "From Python")
    ).x
    assert x.shape == (1000, 2)
    assert_close(np.quantile(np.hypot(*x.T), [0.1, 0.9]), 1, 0.025)


def test_readme_check_passes_for_first_run_and_fails_for_blurred_ring(run_cli, monkeypatch):
    summary = run_cli("train --data circles")
    assert re.search(r"From 1024 samples.*\nnn_accuracy +0\.[45]\d+ \(0\.[45]\d+\) +0.5", summary)
    check_code = extract_code_block(README, "It has worked")
    assert execute_code(check_code).between < 0.09
    blurred = np.c_[default_rng(0).normal(0.9, 0.11, 9000), np.zeros(9000)]
    monkeypatch.setattr(nd.Model, "sample", lambda *_: blurred)
    assert_close(execute_code(check_code).between, 0.18, 0.01)


@parametrize(
    "method, network, name",
    [
        *product(["ddpm", "edm"], ["plain", "mlp"], ["moons", "walks"]),
        *product(["ddpm", "edm", "multiscale"], ["structure"], ["helices"]),
        *product(["vae"], [None], ["moons", "walks"]),
        ("textbook edm", None, "moons"),
        ("textbook multiscale", None, "helices"),
    ],
)
def test_training_reduces_validation_loss_for_every_method_and_network(method, network, name):
    data = (
        nd.generate_helix_bundles(200, 2, 3)
        if name == "helices"
        else nd.read_data({"walks": create_random_walks()}.get(name, name))
    )
    *preset, method = method.split()
    options = dict(zip(["preset"], preset), method=method, width=32, depth=2, steps=60, batch=128)
    options |= dict(network=network) if network else {}
    options |= dict(steps=30, batch=8, depth=1, lr=0.002) if name == "helices" else {}
    model = nd.new_model(data, options)
    validation_x = model.transform.normalize(data.draw_examples(validation=True).repeat(4, 0))
    initial_loss = seed_method(model.method, 0).loss(validation_x).item()
    nd.fit(model)
    assert seed_method(model.method, 0).loss(validation_x).item() < initial_loss - 0.005 * abs(
        initial_loss
    )


@parametrize(
    "data, shift",
    [(nd.toy_points("moons"), 1e4), (create_random_walks(), 0), (create_random_walks(d=3), 0)],
)
def test_scaled_data_gives_scaled_samples(data, shift):
    samples, scaled_samples = (
        nd.train(x, steps=4, batch=16).sample(10, steps=8) for x in (data, 100 * data + shift)
    )
    assert np.median(abs(samples - (scaled_samples - shift) / 100)) < 0.01


def test_samples_preserve_zeros_counts_tails_and_constants():
    data = create_non_gaussian_columns(0, 4000)
    x = nd.train(data, steps=150).sample(20_000)
    assert_close((x[:, :2] == 0).mean(0), (data[:, :2] == 0).mean(0), 0.03)
    assert_close(np.quantile(x[:, 2], 0.99) / np.quantile(data[:, 2], 0.99), 1, 0.075)
    assert (x[:, 3] == 0.1).all() and abs(x[:, 4].std() - 1) < 0.05


def test_samples_preserve_rare_cluster_fraction():
    data = default_rng(0).normal(size=(4000, 2))
    data[:40] += 15
    model = nd.train(data)
    actual, expected = (
        (x.min(1) > 10).mean() for x in (model.sample(12_000), model.data.draw_examples())
    )
    assert 0.75 < actual / expected < 1.25


def test_clusters_are_learned_in_high_dimension():
    rng = default_rng(0)
    centers = rng.uniform(-10, 10, (3, 80))
    data = centers[rng.integers(3, size=900)] + rng.normal(size=(900, 80))
    x = nd.train(data, steps=400, batch=64, width=96, depth=2).sample(300)
    distance = np.linalg.norm(x[:, None] - centers, axis=2).min(1)
    assert np.mean(distance > 2 * 80**0.5) < 0.1  # a Gaussian fit gives 0.8


def test_table_too_small_to_train_preserves_std_and_correlation():
    shared, independent = default_rng(0).normal(size=(2, 40, 200))
    data = shared[:, :1] + independent
    x = nd.train(data, width=8).sample(500)
    assert_close(x.std(0).mean() / data.std(0).mean(), 1, 0.1)
    assert_close(x.mean(1).std() / data.mean(1).std(), 1, 0.15)


def test_isolated_values_are_reported_and_train_as_nearest_other_value(run_cli):
    x = np.c_[create_height_table(300), np.zeros(300)]
    x[[16, 20, 21, 31], [2, 0, 0, 3]] = 400, -9e3, -50, 987654
    read_csv_text("a,b,c,bonus\n" + format_csv_rows(x))
    for command in "inspect t.csv", "train --data t.csv --steps 20 --out m.pt":
        run_cli(command)
        assert "nearest other value in: a, c, bonus\n" in run_cli.stderr
    model = nd.load("m.pt", "t.csv")
    *heights, bonus = (knots[1] for knots in model.transform.knots)
    assert all(100 < values.min() < values.max() < 300 for values in heights) and not bonus.any()
    assert len(model.data.train_indices) == 270  # no row is lost
    restored = model.transform.denormalize(model.transform.normalize(x))
    assert restored[16, 2] == heights[2].max()


def test_isolated_values_neither_break_relation_nor_reach_its_residual():
    parts = create_height_table(300, d=2)
    parts[5, 0] = 1e5
    x = np.c_[parts, parts.sum(1).round(1)]
    x[9, 2] = 7e5
    transform = fit_point_transform(x)
    assert_close(transform.coefficients[:, 0], [1, 1, 0])
    assert all(knots[1].abs().max() < 500 for knots in transform.knots)


@given(seeds)
def test_only_one_or_two_values_beyond_wide_gap_are_isolated(seed):
    column = default_rng(seed).uniform(size=300)
    column[:3] += 1000  # a cluster
    assert not nd.find_isolated_values(column).any()
    column[:3] = 1e3, 1e5, -1e3
    column[3] = 1e7
    assert nd.find_isolated_values(column).nonzero()[0].tolist() == [0, 1, 2, 3]
    assert nd.find_isolated_values(column[3:12])[0]  # in a table of 9 rows


@given(seeds, scales)
@fewer_examples
def test_untrained_model_preserves_column_relations_and_support(seed, unit):
    rng = default_rng(seed)
    summands = rng.gamma(2, 20, (500, 3)).round(2)
    start = rng.uniform(0, 1e4, 500) * unit
    duration = rng.uniform(5, 50, 500) * unit
    binned = 5 * (summands[:, 0] / 5).round()
    data = np.c_[summands.sum(1).round(2), summands, start, start + duration, binned]
    model = nd.new_model(nd.from_array(data), dict(width=8))
    x = model.sample(1000, steps=10)
    assert np.isclose(x[:, 0], x[:, 1:4].sum(1)).mean() > 0.93  # the rest exceed the sum's range
    assert (x[:, 5] < x[:, 4]).mean() <= 0.003
    assert np.isin(x[:, 6], binned).all()
    assert (data.min(0) <= x).all() and (x <= data.max(0)).all()
    train_x = model.data.draw_examples()
    assert_close(model.transform.denormalize(model.transform.normalize(train_x)), train_x, 1e-3)


def test_few_rows_give_no_spurious_relations_and_metrics_detect_violations():
    assert not fit_point_transform(randn(0, 30, 60).numpy()).dependent_knots
    a, b, noise = randn(0, 3, 400).numpy()
    exact, noisy = (np.c_[a, b, a + b + noise_std * noise] for noise_std in (0, 0.1))
    compute_metrics = partial(
        nd.compute_domain_metrics, fit_point_transform(noisy), real=exact[:200]
    )
    assert (
        compute_metrics(exact[200:])["narrow_w1"]
        < 0.1
        < 2
        < compute_metrics(noisy[200:])["narrow_w1"]
    )


def test_column_with_four_rows_per_value_is_treated_as_discrete():
    prices = default_rng(0).uniform(1, 30, 30).round(2)
    x = nd.train(np.c_[prices.repeat(4), create_height_table(120, 1)], steps=1).sample(500)
    assert np.isin(x[:, 0], prices).all()


def test_clusters_are_learned_from_small_table():
    rng = default_rng(0)
    centers = 10 * np.exp(2j * np.pi * np.arange(8) / 8)
    z = rng.choice(centers, 200) + rng.normal(0, 0.5, (200, 2)) @ [1, 1j]
    samples = nd.train(np.c_[z.real, z.imag]).sample(1000) @ [1, 1j]
    assert np.mean(abs(samples[:, None] - centers).min(1) < 2) > 0.97


def test_small_table_keeps_outlier_rare_and_codes_correlated():
    rng = default_rng(0)
    x = rng.normal(50, 10, (60, 3)).round()
    x[7, 0] = 5000
    model = nd.train(x)
    assert (model.sample(2000)[:, 0] > 100).mean() < 0.04
    assert nd.evaluate(model, 1000)["novelty"] > 0.7
    category = rng.integers(2, size=200)
    x = nd.train(np.c_[category + 1, category + 4, rng.integers(10, size=200)]).sample(2000)
    assert (x[:, 1] - x[:, 0] != 3).mean() < 0.04


@parametrize(
    "data",
    [randn(0, 99, 2).bfloat16(), create_random_walks(), "chains"],
    ids=["points", "beads", "atoms"],
)
def test_api_supports_float64_default_inference_mode_and_autocast(tmp_path, data):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            nd.train(data, tmp_path / "m.pt", steps=2, width=8, depth=1, batch=8)
            model = nd.load(tmp_path / "m.pt", data)
            model.config.sampler_steps = 4
            x = model.sample(3)
            assert_close(model.trajectory(3)[-1], x)
            assert nd.evaluate(model, 3)["novelty"] > 0
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(nd.load(tmp_path / "m.pt").sample(3, steps=4), x, 0.01)


def test_training_sigmas_cover_sigma_max():
    edm = train_small_model("moons").method
    sigma = seed_method(edm, 0).draw_sigma(torch.zeros(20_000, 2))
    assert 0.005 < nd.compute_fraction(sigma > edm.sigma_max) < 0.02


def test_tiny_dataset_is_not_memorized():
    assert nd.evaluate(nd.train(nd.toy_points("moons", 20)), 500)["novelty"] > 0.4


def test_textbook_preset_has_expected_configuration():
    polymer = nd.new_model(nd.read_data(create_random_walks(bead_count=12)), {"preset": "textbook"})
    assert sum(parameter.numel() for parameter in polymer.method.parameters()) == 160_536
    assert (polymer.config.steps, polymer.config.sampler_steps) == (400, 200)
    assert polymer.transform.scale == 1
    assert nd.read_data("circles").create_config({"preset": "textbook"}).steps == 4000


@parametrize(
    "shape, options, expected",
    [
        ((4000, 2), {}, dict(steps=(320 + 19 * 60) * 0.4**0.5, width=48, depth=3)),
        ((9000, 30), {}, dict(steps=(320 + 19 * 90) * 2**0.5, width=140, depth=5)),
        ((60, 3), {}, dict(steps=50, width=24, depth=2)),
        ((500, 10), {}, dict(steps=1.1 * (450 - 170) * 1.6)),
        ((500, 5), dict(method="vae"), dict(steps=3 * 308)),
        (
            (1000, 20, 2),
            dict(method="ddpm"),
            dict(steps=1408, width=96, sampler_steps=100),
        ),
        ((50, 6, 2), {}, dict(steps=100)),
        ((100, 6, 3), {}, dict(steps=1000, batch=32, shard_size=64, sampler_steps=27)),
        ((2000, 32, 3), {}, dict(steps=2.2 * 1800, batch=32, shard_size=16)),
        ((40_000, 3, 3), {}, dict(steps=45 * 36_000**0.5)),
        ((20, 128, 3), dict(steps=2500), dict(batch=8, shard_size=4, sampler_steps=60)),
    ],
)
def test_default_config_matches_documented_formulas(shape, options, expected):
    x = create_random_walks(*shape) if shape[2:] else randn(0, *shape).numpy()
    config = nd.read_data(x).create_config(options)
    assert {name: getattr(config, name) for name in expected} == pytest.approx(expected, abs=0.5)


@parametrize("d, shift", [(2, 0.8), (3, 0)])
def test_molecule_sigmas_span_bond_std_to_largest_component_std(d, shift):
    x = create_random_walks(d=d) + randn(0, 300, 6, d).numpy() / 100
    transform = nd.new_model(nd.read_data(x), {}).transform
    sigma_min, sigma_max, P_mean, _ = transform.sigmas
    bond_std = 2**0.5 / 100 / transform.scale
    assert_close([3 * sigma_min / bond_std, sigma_max / transform.pca["std"].max()], [1, 2], 0.1)
    assert_close(P_mean, math.log(bond_std * sigma_max) / 2 + shift, 0.1)
    assert_close(transform.length_scale * transform.scale, 1, 0.01)


def test_progress_tracks_moving_average_and_remaining_time(monkeypatch):
    progress = nd.TrainingProgress()
    for loss in range(1, 31):
        progress.record({"loss": torch.tensor(loss)}, 1000, 0.5)
    assert progress.history == [
        {"step": k, "loss": pytest.approx((k + 1) / 2)} for k in (1, 11, 21)
    ]
    assert progress.describe(90).split() == ["step", "30/90", "loss", "15.500", "30", "s", "left"]
    clock = SimpleNamespace(monotonic=iter([0, 4, 6, 6, 10, 12, 12]).__next__)
    monkeypatch.setattr(nd, "time", clock)
    is_due = nd.create_interval_timer(5)
    assert [is_due() for _ in range(4)] == [False, True, False, True]


def test_progress_is_logged_during_long_training_and_sampling(run_cli, monkeypatch, capsys):
    monkeypatch.setattr(nd, "create_interval_timer", lambda seconds: lambda: True)
    nd.train("moons", steps=3).sample(10_250, steps=1)
    stderr = capsys.readouterr().err
    for expected_text in (
        "preparing 2000 points of shape (2,), 200 for validation",
        "step 1/3",
        "sampled 10240/10250",
        "sampled 10250/10250",
    ):
        assert expected_text in stderr
    assert stderr.count("step 3/3") == 2


def test_seed_sets_initial_parameters_and_data_size_sets_block_size():
    first, same_seed, other_seed = (
        nd.new_model(nd.read_data("moons"), {"seed": seed}).method.net.mlp.layers[0].weight
        for seed in (1, 1, 65)
    )
    assert torch.equal(first, same_seed) and not torch.equal(first, other_seed)
    wide_model = nd.new_model(nd.read_data(randn(0, 9, 512).numpy()), dict(method="vae", width=8))
    models = (
        train_small_model("moons"),
        train_small_model("walks"),
        wide_model,
        train_small_model("walks3"),
        train_small_model("chains"),
    )
    # The samples for a seed depend on the block size, so these values must not change in a release.
    assert [model.block_size for model in models] == [2048, 2048, 1024, 341, 85]


@pytest.mark.parametrize(
    ("name", "method"), [("moons", "edm"), ("walks", "ddpm"), ("walks", "vae")]
)
def test_batched_blocks_match_individually_sampled_blocks(name, method, monkeypatch):
    model = train_small_model(name, method=method)
    monkeypatch.setattr(nd.Model, "block_size", 3)
    config = model.config
    expected = np.concatenate(
        [model.sample_block(3, nd.Seeded(7, block_index), config) for block_index in range(17)]
    )
    assert_close(model.sample(50, 7), expected[:50], 1e-3)
    # The device "cpu:0" selects the accelerator code path.
    assert_close(model.sample(50, 7, device="cpu:0"), expected[:50], 1e-3)


def test_guidance_is_default_only_for_long_runs_on_residue_windows(read_pdb):
    data = read_pdb(format_pdb(), residues=4)
    options = dict(steps=600), dict(steps=9000), dict(steps=9000, preset="textbook")
    assert [data.create_config(overrides).guidance for overrides in options] == [1, 2.6, 1]


@parametrize("pose, x_variance_fraction", [("keep", 0), ("random", 0.5), ("principal", 1)])
def test_training_examples_use_requested_pose(pose, x_variance_fraction):
    vertical = np.arange(6)[:, None] * [0, 1] + 0.05 * create_random_walks()
    x = nd.new_model(nd.read_data(vertical), {"pose": pose}).transform.normalize(
        vertical, nd.Seeded(0)
    )
    assert_close(x[..., 0].square().sum() / x.square().sum(), x_variance_fraction, 0.06)


def test_shard_gradients_are_scaled_and_distinct_across_shards_and_steps():
    model = nd.new_model(nd.read_data("moons"), dict(width=8))
    _, full_gradient = nd.compute_shard_gradient(model, shard_count=1, shard=0)
    model.config.batch *= 2
    shard_gradients = []
    for step, shard in product(range(2), range(2)):
        model.progress.step = step
        shard_gradients.append(nd.compute_shard_gradient(model, 2, shard)[1])
    assert_close(2 * shard_gradients[0], full_gradient)
    assert len(torch.stack(shard_gradients).unique(dim=0)) == 4


@parametrize(
    "option",
    [
        dict(level_weights=(4, 5, 6)),
        dict(weights="data"),
        dict(aligned=True),
        dict(push_pull=0.5),
        dict(sigma_data=2.0),
        dict(pair_layers=0),
        dict(composite=False),
        dict(scale=False),
    ],
)
def test_each_multiscale_option_changes_samples(option):
    def generate_sample(**options):
        return train_small_model("chains", steps=2, batch=2, **options).sample(1, steps=3)

    assert (generate_sample(**option) != generate_sample()).any()


def create_wrapped_denoiser(data, denoise, **options):
    """Return (sampling denoiser, examples, model), with the method's output set to `denoise(x)`."""
    model = nd.new_model(data, dict(width=8, **options))
    model.method.denoise = lambda x, sigma: denoise(x)
    x = model.transform.normalize(data.x[:8])
    return model.build_denoiser(seed_method(model.method, 0), model.config), x, model


def test_denoiser_aligns_output_after_aligned_training():
    D, x, _ = create_wrapped_denoiser(
        nd.generate_helix_bundles(20), lambda x: apply_rigid_motion(x, 0), aligned=True
    )
    assert_close(D(x, 9.0), x, 1e-3)


def test_denoiser_corrects_chirality_of_rigid_fold():
    D, x, _ = create_wrapped_denoiser(
        nd.read_data(create_random_walks(1, 9, 3) + 0.01 * create_random_walks(40, 9, 3)), reflect
    )
    assert_close(nd.kabsch(D(x, 9.0), x), x, 1e-3)


def test_denoiser_rotates_input_under_random_pose():
    D, x, _ = create_wrapped_denoiser(
        nd.read_data(create_random_walks()), lambda x: x * torch.tensor([1, 0])
    )
    assert D(x, 1.0)[..., 1].abs().mean() > 0.05


def test_denoiser_separates_overlapping_atoms_and_preserves_real_examples():
    D, x, model = create_wrapped_denoiser(nd.generate_helix_bundles(20), lambda x: x)
    sigma = 0.3 / model.transform.scale
    assert_close(D(x, sigma), x, 1e-3)
    compressed = x - 0.45 * model.transform.topology.decompose(x)[0]
    assert (D(compressed, sigma) - compressed).abs().max() > 0.01


def test_autoguidance_uses_early_checkpoint_as_guide():
    model = nd.train("moons", steps=80, guidance=2.0, optimiser="adam", lr=0.01)
    early_method = nd.train("moons", steps=2, optimiser="adam", lr=0.01).method
    x = randn(0, 5, 2).float()
    D = model.build_denoiser(seed_method(model.method, 0), model.config)
    with torch.no_grad():
        assert_close(D(x, 0.5), 2 * model.method.denoise(x, 0.5) - early_method.denoise(x, 0.5))


@parametrize("method", ["edm", "vae"])
def test_guidance_reaches_target_radius_and_preserves_bonds(method):
    data = create_random_walks(2000, 8)
    model = nd.train(data, method=method, steps=600 if method == "vae" else 150, batch=128)
    for rg in np.quantile(nd.compute_rg(torch.tensor(data)), [0.1, 0.9]):
        observables = nd.compute_geometry(model.transform, model.sample(100, rg=rg))
        assert abs(observables["rg"].mean() / rg - 1) < 0.05
        # Simply rescaling the samples would give a bond length error of 0.3.
        assert method == "vae" or abs(observables["bond"].mean() - 1) < 0.05
    with pytest.raises(ValueError, match=r"outside the data's 0\.\d+ to 2\.\d+"):
        model.sample(1, rg=9)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_global_state_is_unchanged(tmp_path, two_threads):
    def get_global_state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        numpy_state = np.random.get_state()[1].tolist()
        return torch.get_rng_state().tolist(), numpy_state, torch.get_num_threads(), handlers

    initial_state = get_global_state()
    nd.train("moons", tmp_path / "m.pt", steps=2)
    nd.evaluate(nd.load(tmp_path / "m.pt"), 8)
    assert get_global_state() == initial_state


def test_overlapping_worker_contexts_restore_thread_count(two_threads):
    first, second = nd.open_thread_pool(1), nd.open_thread_pool(1)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert torch.get_num_threads() == 2


def test_two_threads_run_concurrently_with_bitwise_identical_results(two_threads, monkeypatch):
    def train_and_sample():
        model = nd.train("chains", steps=2, width=8, depth=1)  # in two shards
        return model.sample(4, steps=2)  # in two blocks

    def predict_after_barrier(*arguments):
        barrier.wait(timeout=20)
        return predict(*arguments)

    predict = nd.Diffusion.predict
    barrier = threading.Barrier(2)
    monkeypatch.setattr(nd.Model, "block_size", 2)
    with monkeypatch.context() as patch:
        patch.setattr(nd.Diffusion, "predict", predict_after_barrier)
        parallel_samples = train_and_sample()
    torch.set_num_threads(1)
    assert (parallel_samples == train_and_sample()).all()


def test_planar_arc_preserves_chirality():
    rng = default_rng(0)
    heading = (rng.uniform(0.1, 0.6, (1000, 1)) + rng.normal(0, 0.03, (1000, 12))).cumsum(1)
    model = nd.train(np.stack([np.cos(heading), np.sin(heading)], 2).cumsum(1))
    bonds = np.diff(model.sample(1000) @ [1, 1j])
    assert model.transform.mean_structure is None
    assert (np.angle(bonds[:, 1:] / bonds[:, :-1]).sum(1) < 0).mean() < 0.01


def create_hinged_coils(n=300, bead_count=52, d=3):
    """Return randomly posed rigid coils whose second half is at one of two hinge angles."""
    rng = default_rng(0)
    heading = 0.45 * np.arange(bead_count) ** 0.8 + np.zeros((n, 1))
    heading[::3, bead_count // 2 :] -= 0.8
    bonds = np.stack([np.cos(heading), np.sin(heading), np.full((n, bead_count), 0.5)], 2)[..., :d]
    return apply_rigid_motion(
        torch.tensor(bonds.cumsum(1) + rng.normal(0, 0.02, bonds.shape)), 0
    ).numpy()


@parametrize("d", [2, 3])
def test_large_fold_preserves_both_conformations_in_one_orientation(tmp_path, d):
    data = create_hinged_coils(d=d)
    nd.train(data, tmp_path / "m.pt", steps=250, lr=0.02, batch=32)
    model = nd.load(tmp_path / "m.pt", data)
    x = torch.tensor(model.sample(200))
    state_radii = nd.compute_rg(torch.tensor(data[:2]))
    radius_error, state_index = (nd.compute_rg(x)[:, None] - state_radii).abs().min(1)
    assert 0.2 < nd.compute_fraction(state_index == 0) < 0.45
    assert nd.compute_fraction(radius_error < 0.25 * abs(state_radii.diff())) > 0.9
    assert (nd.kabsch(x, x[0]) - x).std() < 0.02 * x.std()
    assert_close(
        nd.compute_rg(torch.tensor(model.sample(9, rg=state_radii[0]))).median(),
        state_radii[0],
        0.02,
    )
    stored = model.transform.mean_structure, model.transform.pca["mean"]
    assert all(
        (model.transform.normalize(data) - tensor).std((1, 2)).min() > 0.02 for tensor in stored
    )


@parametrize(
    "option",
    [{}, dict(method="edm"), dict(network="mlp"), dict(pose="random"), dict(aligned=False)],
)
def test_only_large_folds_are_superposed_by_default(option):
    large, short, flexible = map(
        nd.read_data,
        (
            create_hinged_coils(),
            create_hinged_coils(bead_count=30),
            create_random_walks(bead_count=52, d=3),
        ),
    )
    assert large.get_tuned_config(option).pose == ("random" if option else "fold")
    assert short.get_tuned_config(option).pose == flexible.get_tuned_config(option).pose == "random"
    assert large.get_textbook_config(option).pose != "fold"
    assert nd.read_data(create_hinged_coils(15)).get_tuned_config(option).pose == "random"


@parametrize("bead_count, min_ratio, max_ratio", [(32, 1, 1), (320, 0, 0.2)])
def test_structure_network_is_damped_only_with_many_neighbors(bead_count, min_ratio, max_ratio):
    """At high sigma all residues are neighbors, so undamped forces would grow with their count."""
    model = nd.new_model(
        nd.read_data(create_random_walks(99, bead_count, 3)), dict(width=8, depth=1)
    )
    net = randomize_parameters(model.method.net)
    x = nd.centre(randn(0, 4, bead_count, 3).float())
    damped = net(x, torch.full([4], 1.7))
    net.max_neighbors = math.inf
    assert min_ratio <= damped.std() / net(x, torch.full([4], 1.7)).std() <= max_ratio


@parametrize("guide_std_offset, expected_scale", [(0, 1), (3, 2.2)])
def test_autoguidance_scale_is_selected_from_data(guide_std_offset, expected_scale):
    """A Gaussian model with too large a std improves only if the guide's std is larger still."""
    data = nd.read_data(np.cumsum(default_rng(0).normal(size=(2000, 4, 3)), 1))
    model = nd.new_model(data, dict(steps=2500, width=4, depth=1))
    model.guide = copy.deepcopy(model.method)
    model.guide.pca.std = (0.5 + guide_std_offset) * model.method.pca.std
    model.method.pca.std *= 1.4
    model.config.sampler_steps = 10
    model.progress.step = 2500
    nd.fit(model)
    assert model.config.guidance == expected_scale
    assert not data.create_config(dict(steps=2500, guidance=3.0)).guidance_candidates


@parametrize(
    "corrupt, warning",
    [
        (lambda x: x, None),
        (lambda x: x[1::3].repeat(3, 0), "range of radii"),
        (lambda x: np.r_[x[::2], -x[1::2]], "samples are far from every example"),
        (
            lambda x: x + 0.3 * create_random_walks(300, 1, 3) * (np.arange(52) == 51)[:, None],
            "bond lengths vary too much",
        ),
    ],
)
def test_summary_warns_about_defective_samples(monkeypatch, corrupt, warning):
    model = nd.train(create_hinged_coils(), steps=1)
    monkeypatch.setattr(model, "sample", lambda n: corrupt(create_hinged_coils(600)[300:]))
    assert (
        (warning in nd.format_summary(model))
        if warning
        else ("WARNING" not in nd.format_summary(model))
    )
    model.progress.history.append({"step": 2, "loss": 14.0})
    assert "The loss diverged to 14" in nd.format_summary(model)


@parametrize(
    "name, options", [*MODEL_CASES, ("walks3", dict(guidance=2.0)), ("walks", dict(method="vae"))]
)
def test_all_tensors_follow_model_device(name, options):
    """Meta tensors hold no data but, like GPU tensors, raise when combined with CPU tensors."""
    model = copy.deepcopy(train_small_model(name, **options))
    x = model.transform.normalize(model.data.draw_examples(2))
    guidance_targets = {}
    if name == "walks":
        guidance_targets = model.transform.prepare_guidance(model, rg=1)
    for module in filter(None, [model.method, model.guide]):
        module.to("meta")
    seed_method(model.method, 0).loss(x.to("meta")).backward()
    sampler_config = replace(model.config, sampler_steps=3)
    assert all(
        x.is_meta
        for _, x in model.sample_trajectory(2, nd.Seeded(0), sampler_config, **guidance_targets)
    )


RANK_SCRIPT = """
import os, torch, nanodiff
randn_like, noise_draws = nanodiff.Seeded.randn_like, []
nanodiff.Seeded.randn_like = lambda *a: noise_draws.append(randn_like(*a)) or noise_draws[-1]
model = nanodiff.train("moons", "m" + os.environ["RANK"], steps=5)
torch.save([noise_draws[0], *model.method.parameters()], "rank" + os.environ["RANK"])
"""


def run_on_two_ranks(script, directory):
    (directory / "rank.py").write_text(script)
    launch_arguments = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launch_arguments += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 rank.py"
    env = {**os.environ, "PYTHONPATH": str(Path(nd.__file__).parent)}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, *launch_arguments.split()]
    env["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run(command, cwd=directory, env=env, check=True, timeout=300)


def test_two_ranks_share_parameters_but_not_noise(tmp_path):
    run_on_two_ranks(RANK_SCRIPT, tmp_path)
    rank_0, rank_1 = (torch.load(tmp_path / f"rank{i}") for i in range(2))
    assert not torch.equal(rank_0[0], rank_1[0]) and all(map(torch.equal, rank_0[1:], rank_1[1:]))
    assert [path.name for path in tmp_path.glob("m*")] == ["m0"]
    model = nd.new_model(nd.read_data("moons"), dict(steps=5))
    model.config.shard_size = 256  # one process with the same two shards
    nd.fit(model)
    for actual, expected in zip(model.method.parameters(), rank_0[1:]):
        assert_close(actual.data, expected.data, 1e-4)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no accelerator")
@parametrize("name", ["moons", "chains"])
def test_accelerator_matches_cpu(name):
    device = torch.accelerator.current_accelerator().type
    losses = [
        model.progress.mean_losses["loss"]
        for model in (train_small_model(name, device=device), train_small_model(name))
    ]
    assert_close(*losses, 0.3)  # the CPU splits the batch into shards with different noise
    assert_close(
        train_small_model(name).sample(2, device=device), train_small_model(name).sample(2), 0.02
    )


# ---- model files ---------------------------------------------------------------------------------


@parametrize(
    "name, options",
    [
        ("moons", dict(preset="textbook")),
        ("moons", dict(method="vae")),
        ("walks", dict(method="ddpm", schedule="linear", embedding="learned")),
        ("walks3", dict()),
        ("chains", dict(method="edm", guidance=2.0)),
        ("chains", dict(method="ddpm", timesteps=10)),
        ("chains", dict(method="vae")),
        ("chains", dict(preset="textbook")),
        ("chains", dict(weights="data", aligned=True, push_pull=0.5)),
    ],
)
def test_every_method_trains_saves_and_loads(tmp_path, name, options):
    model = train_small_model(name, **options)
    model.save(tmp_path / "m.pt")
    sample = partial(nd.Model.sample, n=2, steps=None if model.config.method == "vae" else 6)
    x = sample(model)
    assert x.shape == (2, *model.data.shape) and (x == sample(nd.load(tmp_path / "m.pt"))).all()
    if x.ndim == 3:
        assert_close(x.mean(1), 0, 1e-3)


@parametrize(
    "path",
    sorted(ROOT_DIRECTORY.glob(".ci/format-*/*.pt")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_released_model_files_load_reproduce_samples_and_resume(run_cli, path):
    shutil.copytree(path.parent, ".", dirs_exist_ok=True)
    model, expected = nd.load(path.name), np.load("samples.npz")[path.stem]
    assert_close(model.sample(len(expected)), expected, 2e-3)
    if model.source.endswith(".gz"):
        pytest.importorskip("gemmi")
    if model.source in ("", "chains"):  # trained on arrays that are no longer available
        return
    # The learning rate has decayed almost to 0, so one more step barely changes the parameters.
    steps = max(model.config.steps, model.progress.step + 1)
    nd.train(None, path.name, resume=True, steps=steps)
    assert torch.load(path.name)["nanodiff"] == nd.FORMAT_VERSION
    resumed = nd.load(path.name)
    old_parameters, new_parameters = (
        parameters_to_vector(checkpoint.method.parameters()) for checkpoint in (model, resumed)
    )
    assert resumed.progress.step == steps
    assert (
        0
        < (new_parameters - old_parameters).abs().max()
        < 2 * model.config.lr * (steps - model.progress.step)
    )
    x = model.transform.normalize(nd.find_data(resumed).draw_examples(64))
    if steps == model.progress.step + 1:
        assert_close(
            *(seed_method(checkpoint.method, 0).loss(x).item() for checkpoint in (model, resumed)),
            0.05,
        )


@parametrize("version", [1, 2, 3, 4, 5])
def test_released_checkpoint_resumes_to_expected_samples(run_cli, version):
    shutil.copytree(ROOT_DIRECTORY / f".ci/format-{version}", ".", dirs_exist_ok=True)
    x = nd.train(None, "stopped.pt", resume=True).sample(2)
    assert_close(x, np.load("samples.npz")["stopped-resumed"], 2e-3)


def test_model_file_contains_no_example_or_absolute_path(run_cli, tmp_path):
    data = default_rng(0).normal(size=(2000, 3))
    np.save("secret.npy", data)
    nd.train(tmp_path / "secret.npy", "runs/m.pt", steps=2)
    content = Path("runs/m.pt").read_bytes()
    assert tmp_path.name.encode() not in content
    assert not any(row.astype(dtype).tobytes() in content for row in data for dtype in "fd")


@parametrize("shape", [(10, 200), (10, 100, 3)])
def test_stored_principal_components_span_no_example(tmp_path, shape):
    data = default_rng(0).normal(size=shape)
    nd.new_model(nd.read_data(data), dict(width=8)).save(tmp_path / "m.pt")
    model = nd.load(tmp_path / "m.pt")
    x = model.transform.normalize(data).movedim(1, -1).flatten(0, -2)
    # The exact leading principal components would span the examples.
    leading_components = model.transform.pca["V"][:, -len(x) - 5 :]
    assert (
        (x - x @ leading_components @ leading_components.T).norm(dim=1) / x.norm(dim=1)
    ).min() > 0.1


def test_save_never_overwrites_training_data(run_cli):
    np.save("x.npy", create_random_walks(20))
    with pytest.raises(ValueError, match="it is the data"):
        nd.train("x.npy", steps=1, width=8).save("x.npy")
    assert_close(np.load("x.npy"), create_random_walks(20))


def test_data_on_another_drive_is_stored_by_file_name(run_cli, monkeypatch):
    def raise_mount_error(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    np.save("x.npy", create_random_walks(20))
    monkeypatch.setattr(os.path, "relpath", raise_mount_error)
    nd.train("x.npy", "runs/m.pt", steps=1, width=8)
    assert Path(torch.load("runs/m.pt")["source"]) == Path("x.npy")


def test_migrated_model_is_saved_without_examples(run_cli):
    old_model = nd.load(ROOT_DIRECTORY / ".ci/format-1/ensemble.pt")
    old_model.save("new.pt")
    examples = old_model.transform.normalize(old_model.data.x)
    assert (nd.load("new.pt").transform.mean_structure - examples).abs().amax((1, 2)).min() > 1e-3


def test_format_1_table_preserves_extreme_tails():
    transform = nd.load(ROOT_DIRECTORY / ".ci/format-1/outliers.pt").transform
    low, zero, one, high = transform.denormalize(
        torch.tensor([-11.0, 0, 1, 11])[:, None].expand(4, *transform.shape)
    )[:, 0]
    assert_close(
        [(high - zero) / (one - zero), (zero - low) / (one - zero)], 8 + math.sinh(3), 1e-3
    )


def test_data_is_resolved_from_any_directory_or_data_option(run_cli, monkeypatch):
    Path("project").mkdir()
    np.save("project/x.npy", create_random_walks(60))
    nd.train("project/x.npy", "project/runs/m.pt", steps=2, width=8)
    Path("project").rename("moved")
    monkeypatch.setattr(nd.Model, "block_size", 8)
    monkeypatch.chdir("moved/runs")
    assert "novelty" in run_cli("eval m.pt")
    run_cli("train --resume --out m.pt --steps 3")
    Path("../x.npy").rename("y.npy")
    assert "novelty" not in run_cli("eval m.pt") and "x.npy, is absent" in run_cli.stderr
    run_cli("train --resume --out m.pt", expected_error="give it as --data")
    assert "novelty" in run_cli("eval m.pt --data y.npy")
    run_cli("eval m.pt --data moons", expected_error="data has changed")
    np.save("../x.npy", create_random_walks(61))
    assert "novelty" not in run_cli("eval m.pt") and "data has changed" in run_cli.stderr


def test_unreadable_model_files_report_one_line_error(run_cli):
    train_small_model("moons").save("m.pt")
    Path("truncated.pt").write_bytes(Path("m.pt").read_bytes()[:3000])
    torch.save({"weights": torch.ones(1)}, "foreign.pt")
    torch.save({"nanodiff": 1, "code": Path()}, "code.pt")
    torch.save({"nanodiff": 99}, "newer.pt")
    for name in "truncated", "foreign", "code":
        run_cli(f"sample {name}.pt", expected_error="not a nanodiff model")
    run_cli("sample newer.pt", expected_error="format 99, newer")


def test_load_rejects_missing_fields_and_invalid_parameters(run_cli):
    train_small_model("walks", guidance=2.0).save("m.pt")
    checkpoint = torch.load("m.pt")
    groups = "config", "transform", "progress", "weights", "guide"
    for group in (
        checkpoint,
        checkpoint["progress"]["moments"],
        *(checkpoint[name] for name in groups),
    ):
        for name in list(group):
            value = group.pop(name)
            torch.save(checkpoint, "invalid.pt")
            with pytest.raises(ValueError, match=f"lacks the .*{name}|not a nanodiff model"):
                nd.load("invalid.pt")
            group[name] = value
    for name, message in ("net.extra", "unknown parameter"), ("net.mlp.head.bias", "wrong shape"):
        torch.save(
            checkpoint | {"weights": checkpoint["weights"] | {name: torch.ones(1)}}, "invalid.pt"
        )
        run_cli("sample invalid.pt", expected_error=f"invalid.pt is damaged: .*{message}")


def test_load_rejects_single_bit_corruption(run_cli):
    model = train_small_model("moons")
    model.save("m.pt")
    content = bytearray(Path("m.pt").read_bytes())
    content[content.index(model.method.net.mlp.head.weight.detach().numpy().tobytes())] ^= 1
    Path("m.pt").write_bytes(content)
    run_cli("sample m.pt", expected_error="damaged")


def test_new_data_type_needs_only_data_and_transform_classes(run_cli, monkeypatch):
    class HalvedTransform(nd.PointTransform):
        def denormalize(self, x, noisy=False):
            return super().denormalize(x, noisy) / 2

    class HalvedData(nd.PointData):
        def create_transform(self, config):
            return HalvedTransform(**super().create_transform(config).to_dict())

    monkeypatch.setitem(nd.TRANSFORMS, "HalvedTransform", HalvedTransform)
    data = nd.read_data("moons")
    nd.new_model(HalvedData(data.x, data.is_validation, []), {}).save("m.pt")
    assert_close(nd.load("m.pt").sample(9), nd.new_model(data, {}).sample(9) / 2)


# ---- interruption, resumption and data loss ------------------------------------------------------


@pytest.fixture
def at_step_5(monkeypatch):
    """Return a function that registers an action for step 5 of the next training run.

    The final summary and the terminal plot are disabled.
    """
    original_step = nd.MuonAdam.step
    monkeypatch.setattr(nd, "format_summary", lambda model: "")
    monkeypatch.setattr(nd, "render_density_text", lambda x: "")

    def register_action(action):
        def step_with_action(optimizer, gradient, t):
            if t == 5:
                monkeypatch.setattr(nd.MuonAdam, "step", original_step)
                action()
            original_step(optimizer, gradient, t)

        monkeypatch.setattr(nd.MuonAdam, "step", step_with_action)

    return register_action


raise_sigint = partial(signal.raise_signal, signal.SIGINT)
TINY_OPTIONS = "--batch 2 --width 8 --depth 1 --steps 9"


@parametrize(
    "data, signal_number", [("moons", signal.SIGINT), ("chains --guidance 2", signal.SIGTERM)]
)
def test_interrupted_run_resumes_bitwise_identically(run_cli, at_step_5, data, signal_number):
    run_cli(f"train --data {data} {TINY_OPTIONS} --out reference.pt")
    at_step_5(partial(signal.raise_signal, signal_number))
    run_cli(f"train --data {data} {TINY_OPTIONS}", expected_status=130)
    assert nd.load("runs/001.pt").progress.step == 5 and os.listdir("runs") == ["001.pt"]
    run_cli("train --data moons --out runs/001.pt", expected_error="interrupted run: add --resume")
    run_cli("train --resume --data circles", expected_error="data has changed")
    run_cli("train --resume --lr 0.3", expected_error="cannot change lr")
    run_cli("train --resume")
    expected, actual = nd.load("reference.pt"), nd.load("runs/001.pt")
    assert all(map(torch.equal, expected.method.parameters(), actual.method.parameters()))
    assert expected.progress.history == actual.progress.history
    assert (expected.sample(1, steps=4) == actual.sample(1, steps=4)).all()


def test_interrupted_overwrite_preserves_finished_model_and_permissions(run_cli, at_step_5):
    run_cli(f"train --data moons {TINY_OPTIONS} --out m.pt")
    Path("m.pt").chmod(0o600)
    original_content, mode = Path("m.pt").read_bytes(), Path("m.pt").stat().st_mode
    at_step_5(raise_sigint)
    run_cli(f"train --data circles {TINY_OPTIONS} --out m.pt --force", expected_status=130)
    assert (
        Path("m.pt").read_bytes() == original_content and Path("m.pt.part").stat().st_mode == mode
    )
    run_cli("sample m.pt.part")
    run_cli("train --resume --out m.pt")
    assert nd.load("m.pt").source == "circles" and os.listdir() == ["m.pt"]
    assert Path("m.pt").stat().st_mode == mode


def test_resume_leaves_finished_run_unchanged(run_cli, at_step_5):
    run_cli(f"train --data moons {TINY_OPTIONS}")
    run_cli("train --resume")
    assert nd.load("runs/001.pt").progress.step == 9 and os.listdir("runs") == ["001.pt"]
    assert "already finished" in run_cli.stderr
    at_step_5(raise_sigint)  # a signal during the last step must not be ignored
    run_cli(f"train --data moons {TINY_OPTIONS} --steps 5 --out m.pt", expected_status=130)
    assert nd.load("m.pt").progress.step == 5 and "--resume --out" in run_cli.stderr


def test_concurrent_run_cannot_use_same_output_path(run_cli, at_step_5):
    def start_concurrent_runs():
        run_cli(
            f"train --data circles {TINY_OPTIONS} --out runs/001.pt --force",
            expected_error="another run",
        )
        run_cli("train --resume --out runs/001.pt", expected_error="another run")
        run_cli(f"train --data circles {TINY_OPTIONS}")

    at_step_5(start_concurrent_runs)
    run_cli(f"train --data moons {TINY_OPTIONS}")
    assert [nd.load(f"runs/00{i}.pt").source for i in (1, 2)] == ["moons", "circles"]


def test_killed_run_can_be_sampled_and_resumed(run_cli, at_step_5, monkeypatch):
    monkeypatch.setattr(
        nd, "create_interval_timer", lambda seconds: lambda: True
    )  # save at every step
    at_step_5(sys.exit)
    with pytest.raises(SystemExit):
        run_cli(f"train --data moons {TINY_OPTIONS}")
    assert nd.load("runs/001.pt").progress.step == 4
    run_cli("sample")
    run_cli(
        "train --data moons --out runs/001.pt --force",
        expected_error="interrupted run: add --resume",
    )
    run_cli("train --resume")
    assert os.listdir("runs") == ["001.pt"] and nd.load("runs/001.pt").progress.step == 9


def test_stale_lock_file_does_not_block_training(run_cli, at_step_5):
    Path("m.pt.nanodiff-lock").touch()  # the only file that an immediately killed run leaves
    Path("m.pt.lock").touch()  # an unrelated user file
    run_cli(f"train --data moons {TINY_OPTIONS} --out m.pt")
    assert sorted(os.listdir()) == ["m.pt", "m.pt.lock"]


@parametrize("error", [NotImplementedError(), OSError(37, "No locks available")])
def test_train_works_without_file_locks_and_ignores_stray_rank_variable(
    run_cli, at_step_5, monkeypatch, error
):
    monkeypatch.setattr("filelock.FileLock.acquire", Mock(side_effect=error))
    monkeypatch.setenv("RANK", "3")
    run_cli(f"train --data moons {TINY_OPTIONS} --out m.pt")
    assert os.listdir() == ["m.pt"]
    run_cli("sample missing.pt", expected_error="no model file")


def test_short_run_resumed_with_more_steps_matches_fresh_run(run_cli):
    nd.train("moons", "m.pt", steps=2, width=8, seed=3)
    resumed = nd.train(None, "m.pt", resume=True, steps=8)
    assert (resumed.sample(2) == nd.train("moons", steps=8, width=8, seed=3).sample(2)).all()


def test_copied_model_never_overwrites_training_data(run_cli):
    read_csv_text("a,b,c\n" + format_csv_rows(create_height_table()))
    nd.train("t.csv", "runs/m.pt", steps=1)
    shutil.copy("runs/m.pt", "copy.pt")
    run_cli("sample copy.pt --out t.csv --force", expected_error="it is the data")
    with pytest.raises(ValueError, match="it is the data"):
        nd.load("copy.pt").save("t.csv")


def test_data_file_can_be_rewritten_during_training(run_cli, at_step_5):
    np.save("x.npy", create_random_walks())
    at_step_5(lambda: np.save("x.npy", create_random_walks(3)))
    model = nd.train("x.npy", steps=6, width=8, depth=1, batch=8)
    assert (model.sample(2) == train_small_model("walks").sample(2)).all()


def test_resume_accepts_estimated_noise_weights_only_if_run_used_them(run_cli, at_step_5):
    for name, option in ("a", "--weights data"), ("b", ""):
        run_cli(f"train --data chains {TINY_OPTIONS} --steps 1 --out {name} {option}")
    run_cli("train --resume --out a --weights data --steps 2")
    run_cli("train --resume --out b --weights data", expected_error="cannot change weights")


def test_files_in_training_directory_are_never_overwritten(read_pdb, run_cli):
    Path("data/more").mkdir(parents=True)
    Path("data/more/a.pdb").write_text(format_pdb())
    nd.train("data", "data/m.pt", residues=4, steps=1, width=8)
    run_cli("sample data/m.pt --out data/more/a.pdb --force", expected_error="it is the data")
    nd.train(None, "data/m.pt", resume=True, steps=2)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
@parametrize("command", ["sample m.pt", "inspect moons", "train --data moons --steps 1"])
def test_output_follows_symlinks_and_rejects_pipes_and_directories(run_cli, at_step_5, command):
    train_small_model("moons").save("m.pt")
    os.mkfifo("pipe.npy")
    run_cli(command, "--out pipe.npy --force", expected_error="a pipe")
    run_cli(command, "--out new.npy/", expected_error="a directory")
    assert Path("pipe.npy").is_fifo() and not Path("new.npy").exists()
    Path("target").touch()
    Path("link.npy").symlink_to("target")
    run_cli(command, "--out link.npy --force")
    assert Path("link.npy").is_symlink() and Path("target").stat().st_size > 100


def test_full_disk_reports_one_line_error_and_preserves_existing_file(run_cli, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    train_small_model("moons").save("m.pt")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    run_cli("train --data circles --steps 1 --out m.pt --force", expected_error="No space left")
    assert nd.load("m.pt").source == "moons" and os.listdir() == ["m.pt"]


def test_diverged_run_reports_one_line_error_and_saves_no_model(run_cli, monkeypatch):
    monkeypatch.setattr(nd.EDM, "loss", lambda *_: torch.tensor(math.nan))
    run_cli(f"train --data moons {TINY_OPTIONS}", expected_error="diverged at step 0")
    assert not nd.find_newest_run()


def test_second_sample_run_cannot_write_same_file(run_cli, monkeypatch):
    def sample_while_other_runs(*args, **kwargs):
        monkeypatch.setattr(nd.Model, "sample", sample)
        run_cli("sample m.pt -n 3 --out x.npy", expected_error="another run is writing")
        return sample(*args, **kwargs)

    sample = nd.Model.sample
    train_small_model("moons").save("m.pt")
    monkeypatch.setattr(nd.Model, "sample", sample_while_other_runs)
    run_cli("sample m.pt -n 2 --out x.npy")
    assert len(np.load("x.npy")) == 2 and sorted(os.listdir()) == ["m.pt", "x.npy"]


def test_output_name_is_either_rejected_before_training_or_written(run_cli):
    run_cli(f"train --data moons --out {'m' * 250}", expected_error="too long")
    assert "step" not in run_cli.stderr
    for name in "m" * 240, "m.safetensors":
        nd.train("moons", name, steps=1)
        assert nd.load(name).progress.step == 1


def test_built_in_data_is_identified_by_name(run_cli, monkeypatch):
    nd.train("circles", "m.pt", steps=1)
    x = nd.toy_points("circles")
    monkeypatch.setattr(nd, "toy_points", lambda name: np.nextafter(x, 9))  # as on another CPU
    assert nd.train(None, "m.pt", resume=True, steps=2).progress.step == 2
    run_cli("train --resume --out m.pt --data moons", expected_error="data has changed")


@parametrize("device", ["cuda", "cuda:0", torch.device("cuda")])
def test_each_rank_gets_its_own_gpu_and_nccl(monkeypatch, device):
    monkeypatch.setattr(nd, "get_rank_and_world_size", lambda: (3, 4))
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name in "init_process_group", "destroy_process_group":
        monkeypatch.setattr(nd.distributed, name, Mock())
    monkeypatch.setattr(nd, "use_device", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        nd.train("moons", device=device)
    nd.distributed.init_process_group.assert_called_with("nccl")
    assert nd.use_device.call_args.args[1] == "cuda:1"


def test_out_of_memory_reports_one_line_error(run_cli, at_step_5):
    at_step_5(lambda: torch.empty(2**50))
    run_cli(f"train --data moons {TINY_OPTIONS}", expected_error="out of memory")
    at_step_5(Mock(side_effect=torch.OutOfMemoryError("CUDA error: out of memory")))
    run_cli(f"train --data moons {TINY_OPTIONS}", expected_error="out of memory")
    at_step_5(lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):  # any other RuntimeError is a bug and must propagate
        run_cli(f"train --data moons {TINY_OPTIONS}")


@parametrize(
    "invalid_call, message",
    [
        (lambda: nd.train("moons", resume=True), "the model file as `out`"),
        (lambda: nd.train(create_random_walks(), scale="false"), "--scale must be"),
        (lambda: nd.train("moons", steps=2.5), "--steps must be"),
        (lambda: nd.train(np.ma.masked_less(create_random_walks(), 0)), "masked"),
        (lambda: train_small_model("moons").sample(1e2), "must be an int"),
        (lambda: train_small_model("moons").sample(1, sampler="fast"), "--sampler must be one of"),
        (lambda: train_small_model("moons").sample(1, steps=0), "--steps must be from"),
        (lambda: train_small_model("moons").sample(1, steps=2.5), "--steps must be from"),
        (lambda: train_small_model("moons").trajectory(9999), "limit of 2048"),
        (lambda: train_small_model("walks", method="vae").sample(1, steps=2), "a VAE has no"),
        (lambda: nd.train("moons", epochs=2), "unknown option epochs"),
        (lambda: nd.train("moons", method="gan"), "--method must be one of"),
        (lambda: nd.train("chains", weights=(math.inf, math.inf, 1)), "3 non-negative numbers"),
        (lambda: nd.train(create_random_walks(d=3), repulsion=True), "--repulsion does not apply"),
        (lambda: nd.train("chains", method="vae", repulsion=True), "--repulsion does not apply"),
        (lambda: nd.train(create_random_walks(), network="structure"), "needs 3-D molecules"),
        (lambda: nd.train("chains", width=10), "a multiple of 4"),
        (lambda: nd.train("moons", width=6000), "would not fit"),
        (lambda: nd.train("chains", width=2000), "would not fit"),
        (lambda: nd.load("missing.pt"), "no model file"),
        (lambda: train_small_model("moons").save("."), "it is a directory"),
    ],
)
def test_invalid_api_calls_raise(run_cli, invalid_call, message):
    with pytest.raises((ValueError, OSError), match=message):
        invalid_call()


# ---- metrics and plots ---------------------------------------------------------------------------


def test_two_sample_metrics_detect_blur_memorization_and_missing_cluster():
    rings = nd.toy_points("circles", 12_000)
    rings[:60] += 5
    data = nd.from_array(rings[:6000])
    compare = partial(
        nd.compare_samples,
        fit_point_transform(data.x),
        data=data,
        train_examples=data.draw_examples(),
        size=2000,
    )
    missing_cluster = rings[6000:]
    complete = np.r_[missing_cluster[60:], missing_cluster[:60] + 5]
    blurred = complete + default_rng(1).normal(0, 0.1, complete.shape)
    baseline = compare(complete)
    assert abs(baseline["nn_accuracy"] - 0.5) < 0.03 and baseline["least_covered"] > 0.7
    assert compare(blurred)["nn_accuracy"] > baseline["nn_accuracy"] + 0.03
    assert compare(missing_cluster)["least_covered"] == 0
    assert compare(missing_cluster[60:92])["least_covered"] > 0  # too few samples to detect it
    assert compare(data.draw_examples())["novelty"] < 0.01 and abs(baseline["novelty"] - 1) < 0.3


@parametrize("n", [60, 3000])
def test_novelty_is_1_for_new_rows_of_rounded_or_discrete_table(n):
    for x in (
        default_rng(0).normal(size=(2 * n, 2)).round(1),
        default_rng(0).integers(2, size=(2 * n, 2)) * 1.0,
    ):
        data = nd.from_array(x[:n])
        assert_close(
            nd.compare_samples(
                fit_point_transform(data.x), x[n:], data, data.draw_examples(), n // 2
            )["novelty"],
            1,
            0.15,
        )


def test_validation_loss_is_independent_of_batch_size():
    models = [nd.new_model(nd.read_data("moons"), {"batch": n}) for n in (8, 512)]
    assert len({nd.evaluate(model, n)["held_out_loss"] for model, n in zip(models, (4, 99))}) == 1


def test_metrics_of_many_samples_average_over_equal_groups():
    data = nd.from_array(randn(0, 1000, 2).numpy())
    compare = partial(
        nd.compare_samples,
        fit_point_transform(data.x),
        data=data,
        train_examples=data.draw_examples(),
        size=100,
    )
    matching, shifted = randn(1, 100, 2).numpy(), 9 + randn(2, 100, 2).numpy()
    combined = compare(np.r_[matching, shifted, matching[:7]])
    for name in "nn_accuracy", "sliced_w1":
        assert_close(combined[name], (compare(matching)[name] + compare(shifted)[name]) / 2)
    assert compare(shifted)["nn_accuracy"] > 0.95 and compare(matching)["sliced_w1"] < 0.3
    assert nd.compute_nn_accuracy(torch.zeros(5, 1), torch.zeros(5, 1)) == pytest.approx(
        4 / 9
    )  # all tied
    lattice = torch.arange(12.0).repeat_interleave(20)[:, None]
    assert_close(nd.compute_min_coverage(torch.cat([lattice, lattice[20:]]), lattice), 240 / 460)


def test_eval_reports_each_model_with_its_real_data_baseline(run_cli, monkeypatch):
    models = (
        train_small_model("moons"),
        train_small_model("moons", method="edm", preset="textbook"),
        train_small_model("moons", seed=1),
    )
    monkeypatch.setattr(nd.Model, "block_size", 64)
    for name, model in zip("abc", models):
        model.save(name)
    rows = json.loads(run_cli("eval a b c --json"))
    assert [(row["samples"], row["network_calls"], row["steps"]) for row in rows[:2]] == [
        (256, 32, 6),
        (256, 35, 6),
    ]
    assert rows[0]["weights"] == sum(
        parameter.numel() for parameter in models[0].method.parameters()
    )
    assert rows[0]["samples_per_second"] > 100 and 0 < rows[0]["train_seconds"] < 60
    baseline = rows[0]["real"]
    assert abs(baseline["nn_accuracy"] - 0.5) < 0.1 and abs(baseline["novelty"] - 1) < 0.25
    assert baseline["least_covered"] > 0.5 and rows[0]["nn_accuracy"] > 0.6
    header, *lines = run_cli("eval a b c").splitlines()
    assert header.split() == ["real", "data", "a", "real", "data", "b", "c"]
    values = baseline, rows[0], rows[1]["real"], *rows[1:]
    assert lines[0].split() == [
        "nn_accuracy",
        *(f"{metrics['nn_accuracy']:.3f}" for metrics in values),
    ]
    assert len({len(line) for line in (header, *lines)}) == 1


def test_lengths_and_angles_match_known_shape():
    square = 5 + np.array([[0.0, 0], [2, 0], [2, 2], [0, 2.1]])
    data = nd.read_data(square + 1e-4 * create_random_walks(9, 4))
    transform = data.create_transform(nd.Config())
    observables = nd.compute_geometry(transform, square[None])
    assert_close(
        [observables[name].mean() for name in ("rg", "bond", "angle", "ends")],
        [1.43, 2, 91.4, 2.1],
        0.01,
    )
    metrics = nd.compute_molecule_metrics(transform, 1.5 * data.x, data.x)
    assert_close(metrics["bond_error"], 1, 0.01)
    assert set(metrics) == {
        "rg_w1",
        "bond_w1",
        "angle_w1",
        "ends_w1",
        "bond_error",
        "worst_bond",
        "rg_spread",
    }
    assert_close(
        nd.compute_js_divergence(torch.tensor([1.0, 0]), torch.tensor([0.5, 0.5])), 0.3113, 1e-3
    )


@parametrize(
    "i, j, clash_distance",
    [(3, 19, 2.9 - 0.4), (1, 19, 1.7 + 1.52 - 0.4), (3, 7, 2.9 - 0.8), (15, 19, 2.9 - 0.4)],
)
def test_clash_is_overlap_of_van_der_waals_radii(i, j, clash_distance):
    data = nd.generate_helix_bundles(9, 2, 4)
    transform = data.create_transform(nd.Config())
    x = 9 * torch.arange(32.0)[:, None].repeat(2, 1, 3)
    x[:, j] = x[:, i] + torch.tensor([[clash_distance - 0.02, 0, 0], [clash_distance + 0.02, 0, 0]])
    assert nd.detect_clashes(transform, x).tolist() == [True, False]
    assert nd.compute_molecule_metrics(transform, x.numpy(), None)["in_contact"] == 0


def test_metrics_detect_helices_mirror_images_clashes_and_memorization():
    model = train_small_model("chains")
    validation_x, train_x = (
        model.data.draw_examples(100, validation=True),
        model.data.draw_examples(100),
    )
    compute_metrics = partial(nd.compute_molecule_metrics, model.transform, real=train_x)
    observables = nd.compute_geometry(model.transform, validation_x)
    assert_close(
        [observables[name].mean().rad2deg() for name in ("phi", "psi", "trace_torsion")],
        [-62, -42, 50],
        0.12,
    )
    baseline, reflected = compute_metrics(validation_x), compute_metrics(-validation_x)
    assert baseline["rama_js"] < 0.01 and reflected["rama_js"] > 0.99
    assert (baseline["right_handed"], reflected["right_handed"]) == (1, 0)
    assert (
        baseline["clash_free"] > 0.9
        and baseline["in_contact"] == 1
        and baseline["bond_error"] < 0.02
    )
    # Move an O next to a C of another chain, without moving any CA.
    validation_x[:, 3] = validation_x[:, 50] + [2.3, 0, 0]
    assert compute_metrics(validation_x)["clash_free"] == 0
    copies = apply_rigid_motion(torch.tensor(train_x), 0).numpy()
    assert nd.compare_samples(model.transform, copies, model.data, train_x, 100)["novelty"] < 0.01


def test_metrics_detect_wrong_side_chain_torsion_with_correct_backbone():
    def create_with_side_chain(chi):
        x = torch.tensor(nd.generate_helix_bundles(600, 1, 3).x)
        n, ca, c = x[:, 8:11].unbind(1)
        cb = ca + nd.build_frames(n, ca, c) @ torch.tensor([0, 1.2, -0.9])
        cg = (
            cb
            + (
                nd.build_frames(ca, n, cb)
                @ torch.stack([0.5 + 0 * chi, 1.4 * chi.sin(), 1.4 * chi.cos()], 1)[..., None]
            )[..., 0]
        )
        return torch.cat([x, cb[:, None], cg[:, None]], 1).numpy()

    labels = nd.create_backbone_labels(1, 3) + [
        nd.AtomLabel("A", "3", "GLY", name, "C") for name in ("CB", "CG")
    ]
    peaked, uniform = (
        create_with_side_chain(math.pi + std * randn(0, 600).float()) for std in (0.2, 3)
    )
    data = nd.AtomData(peaked[:400], np.arange(400) < 100, labels)
    transform = data.create_transform(nd.Config())
    baseline, degraded = (
        nd.compare_samples(transform, x[400:], data, data.draw_examples(), 200)
        for x in (peaked, uniform)
    )
    assert baseline["worst_torsion"] < 0.05 < 0.5 < degraded["worst_torsion"]
    assert (
        degraded["nn_accuracy"] > 0.8 > 0.6 > baseline["nn_accuracy"]
        and degraded["rama_js"] == baseline["rama_js"]
    )
    assert (
        degraded["torsion_w1"] > 2 * baseline["torsion_w1"]
        and degraded["novelty"] > 2 > baseline["novelty"]
    )
    assert degraded["least_covered"] < 0.5 * baseline["least_covered"]


def test_inverted_stereocenter_is_counted_and_corrected_by_denoiser():
    tetrahedron = np.array([[1, 1, 1], [0, 0, 0], [1, -1, -1], [-1, 1, -1]]) * 0.87
    x = tetrahedron + default_rng(0).normal(0, 0.01, (4, 4, 3))
    labels = [nd.AtomLabel("A", "1", "ALA", name, name[0]) for name in ("N", "CA", "C", "CB")]
    transform = nd.new_model(nd.AtomData(x, np.zeros(4, bool), labels), {}).transform
    assert nd.compute_molecule_metrics(transform, np.r_[x[:3], -x[3:]], x)["stereo_right"] == 0.75
    for enantiomer in x, -x:
        D, normalized, _ = create_wrapped_denoiser(
            nd.AtomData(enantiomer, np.zeros(4, bool), labels), reflect
        )
        assert_close(nd.kabsch(D(normalized, 1.0), normalized), normalized, 1e-3)
        assert_close(
            nd.compute_distances(D(reflect(normalized), 1.0)),
            nd.compute_distances(normalized),
            1e-3,
        )


def test_diagnostics_detect_frozen_residues():
    options = dict(width=8, depth=1, pose="keep", repulsion=False)
    model, first_denoised = nd.new_model(nd.generate_helix_bundles(200), options), []
    model.method.net = StubNetwork()
    baseline, denoise = nd.evaluate(model, 32), model.method.denoise

    def denoise_with_frozen_residues(x, sigma):
        """Denoise atoms and chains, but keep the residue level of the first denoised output."""
        D = denoise(x, sigma)
        if isinstance(sigma, torch.Tensor):  # called for the validation loss
            return D
        first_denoised[:] = [D] if sigma == model.method.get_sigmas(2)[0] else first_denoised
        return model.transform.topology.combine_outputs(D, first_denoised[0], D)

    model.method.denoise = denoise_with_frozen_residues
    degraded = nd.evaluate(model, 8)
    assert baseline["residue_moved"] > 0.7 and abs(baseline["residue_spread"] - 1) < 0.1
    assert degraded["residue_moved"] < 0.01 and degraded["residue_spread"] < 0.5


def get_panels(figure):
    """Map the title, or else the first line of the x label, to each visible Axes."""
    visible = [ax for ax in figure.axes[::-1] if ax.get_visible()]
    return {ax.get_title() or ax.get_xlabel().split("\n")[0]: ax for ax in visible}


@given(st.integers(1, 500), st.sampled_from([0.01, 1, 25]))
def test_bins_span_equal_step_counts_of_rounded_column(n, step):
    x = 7 + step * np.arange(n)
    counts, _ = np.histogram(x, nd.compute_bin_edges(x))
    assert counts.sum() == n and min(n, 15) <= len(counts) <= 32
    assert len(set(counts[:-2])) <= 1


def test_point_plot_shows_data_samples_loss_and_both_processes(tmp_path):
    pytest.importorskip("matplotlib")
    model = train_small_model("moons")
    model.save(tmp_path / "m.pt")
    figure, animation = nd.plot(nd.load(tmp_path / "m.pt")), nd.create_animation(model)
    panels = get_panels(figure)
    assert figure.subfigs[0].get_suptitle().startswith("edm on moons")
    assert_close(panels["data"].lines[0].get_xydata(), animation.forward[-1])
    assert_close(panels["samples"].lines[0].get_xydata(), animation.reverse[-1])
    assert_close(
        panels["step"].lines[0].get_xydata(), [[*row.values()] for row in model.progress.history]
    )
    assert panels["step"].get_legend() and panels["data"].get_xlim() == (-1, 1)
    frame_axes = figure.axes[5:]
    assert [ax.get_ylabel() for ax in frame_axes[::5]] == ["forward", "reverse"]
    frames = [*animation.forward[::8].flip(0), *animation.reverse[::8]]
    assert_close(np.array([ax.lines[0].get_xydata() for ax in frame_axes]), torch.stack(frames))
    assert (
        frame_axes[0].get_title() == frame_axes[-1].get_title() == "σ = 0"
        and frame_axes[0].figure.get_visible()
    )
    noise_stds = (animation.forward - animation.forward[-1]).std((1, 2))
    assert (noise_stds.diff() < 0).all() and 0.8 < animation.forward[0].std() / animation.forward[
        -1
    ].std() < 1.1


@parametrize(
    "source, row_count",
    [("circles", 12_000), (create_height_table(60), 60), (create_height_table(700, 512), 512)],
)
def test_animation_has_equal_row_counts_and_no_duplicates(source, row_count):
    model = nd.new_model(nd.read_data(source), dict(method="vae", width=8))
    model.source = nd.resolve_source_path(source)
    animation = nd.create_animation(model)
    assert len(animation.forward[-1].unique(dim=0)) == len(animation.forward[-1]) == row_count
    assert animation.reverse.shape == animation.forward.shape


@parametrize(
    "column_count, expected_x, expected_y",
    [(1, "1", "random"), (2, "1", "2"), (3, "mostly", "column")],
)
def test_animation_labels_both_axes(column_count, expected_x, expected_y):
    model = nd.new_model(
        nd.from_array(create_height_table(60)[:, :column_count]), dict(method="vae", width=8)
    )
    x_label, y_label = nd.create_animation(model).axes
    assert expected_x in x_label and expected_y in y_label


def test_table_plot_uses_column_names_and_clips_outliers(run_cli):
    pytest.importorskip("matplotlib")
    x = create_height_table(100)
    x[:3, 1] = 1e6
    read_csv_text("$a^$,b,c\n" + format_csv_rows(x))
    model = nd.train("t.csv", steps=2)
    figure = nd.plot(model)
    figure.draw_without_rendering()  # column names must not be parsed as mathtext
    panels = get_panels(figure)
    for name in "$a^$", "b", "c":
        assert len(panels[name].patches) == 2
        assert 100 < panels[name].dataLim.x0 < panels[name].dataLim.x1 < 300
    assert panels["b"].get_xlabel().endswith("and 1e+06") and panels["c"].get_xlabel() == "c"
    assert panels["data"].get_xlabel().startswith("mostly")
    assert nd.create_animation(model).forward[-1].abs().median() > 0.1


def test_animation_names_columns_of_each_axis_and_shows_only_real_rows():
    a, b = default_rng(0).normal(size=(2, 300))
    model = nd.new_model(nd.from_array(np.c_[a, b, -a], ["a", "b", "c"]), dict(width=8))
    x_label, y_label = nd.create_animation(model).axes
    assert set(x_label.split()) == {"mostly", "+0.7", "-0.7", "a", "c"} and y_label[-2:] == " b"
    a[:9] = 50 + np.arange(9)
    b[20] = 1e4  # isolated
    model = nd.new_model(nd.from_array(np.c_[a, b]), dict(width=8))
    xy = nd.create_animation(model).forward[-1].numpy()
    rows = model.data.draw_examples(len(xy))
    in_frame = abs(xy).max(1) < 1
    assert (in_frame == (abs(rows).max(1) < 9)).all()
    assert_close([np.corrcoef(xy[in_frame, j], rows[in_frame, j])[0, 1] for j in range(2)], 1)


def test_structure_plot_shows_bonds_histograms_ramachandran_maps_and_levels(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(nd.Model, "block_size", 2)
    model = nd.new_model(nd.generate_helix_bundles(30, 2, 4), dict(width=8, depth=1))
    model.config.sampler_steps = 4
    nd.fit(replace(model, config=replace(model.config, steps=1), progress=model.progress))
    panels = get_panels(nd.plot(model))
    chains = panels["data"].lines[1:]
    assert len({line.get_color() for line in chains}) == len(chains) == 2
    assert np.isnan(chains[0].get_xdata()[2::3]).all()  # NaNs separate the bond segments
    for label, low, high in (
        ("radius of gyration", 3, 9),
        ("bond length", 0, 9),
        ("bond angle (°)", 0, 180),
    ):
        ax = panels[label]
        assert len(ax.patches) == len(ax.get_legend().texts) == 2
        assert low <= ax.dataLim.x0 < ax.dataLim.x1 <= high
    density = panels["Ramachandran, data"].images[0].get_array()
    assert np.unravel_index(density.argmax(), density.shape) in [(6, 5), (6, 6), (7, 5)]  # psi, phi
    assert_close((density**2).sum(), 1)
    assert (
        len(panels["relative to the data's RMS"].patches) == 6 and "Ramachandran, samples" in panels
    )


def test_vae_plot_has_latent_map_and_no_empty_panel(tmp_path):
    pytest.importorskip("matplotlib")
    model = train_small_model("walks", method="vae")
    model.save(tmp_path / "m.pt")
    figure = nd.plot(nd.load(tmp_path / "m.pt"))
    panels = get_panels(figure)
    assert "data" not in panels and not figure.axes[-1].figure.get_visible()
    assert (
        len(panels["latent space, colored by radius of gyration"].collections[0].get_offsets())
        == 2 * model.block_size
    )
    figure = nd.plot(train_small_model("walks", method="ddpm", timesteps=4), model)
    assert all(ax.has_data() for ax in figure.axes)
    assert [ax.get_xlabel() for ax in figure.axes].count("bond angle (°)") == 2
    assert figure.get_figwidth() > 1.3 * figure.get_figheight() > 12


def test_gif_runs_from_noise_to_samples(run_cli, monkeypatch):
    image_module = pytest.importorskip("PIL.Image")
    monkeypatch.setattr(nd, "get_plot_count", lambda transform, rows: 300)
    model = train_small_model("moons", method="ddpm", timesteps=3)
    model.save("$m^$")  # the file name must not be parsed as mathtext
    titles, draw = [], nd.draw_frame
    monkeypatch.setattr(
        nd,
        "draw_frame",
        lambda ax, *args: titles.append((len(ax.lines), args[2])) or draw(ax, *args),
    )
    run_cli("plot $m^$ --out p.gif")
    assert [*dict.fromkeys(titles)] == [
        (0, f"σ = {sigma:.2g}") for sigma in model.method.get_sigmas(3)
    ]
    assert image_module.open("p.gif").n_frames >= 4


@parametrize("output_path, magic_bytes", [("", b"\x89PNG"), ("p.pdf", b"%PDF")])
def test_plot_format_follows_output_suffix(run_cli, monkeypatch, output_path, magic_bytes):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(nd, "plot_model", lambda *_: 1)
    train_small_model("moons").save("m.pt")
    command = "plot m.pt" + f" --out {output_path}" * bool(output_path)
    assert (output_path or "m.png") in run_cli(command)
    assert Path(output_path or "m.png").read_bytes().startswith(magic_bytes)
    run_cli(command, expected_error="add --force")


def test_animation_of_skewed_table_starts_unskewed_and_ends_at_samples():
    model = nd.train(default_rng(0).lognormal(size=(3000, 2)), steps=20)
    animation = nd.create_animation(model, 3)
    skews = [
        float(((frame - frame.mean(0)) / frame.std(0)).pow(3).mean())
        for frame in animation.forward[[0, -1]]
    ]
    assert abs(skews[0]) < 0.4 and skews[1] > 2
    last_frame = animation.reverse[-1, :2000].numpy()
    for axis in 0, 1:
        order = model.sample(2000, 3)[:, axis].argsort()
        assert np.diff(last_frame[order, axis]).min() > -1e-4
    assert_close(animation.forward[-1].mean(0), 0, 0.01)
    assert_close(*animation.forward[-1].std(0), 0.1)  # standardized without the far tail
    assert (
        nd.compute_fraction(torch.cat([animation.forward[-1], animation.reverse[-1]]).abs() < 1)
        > 0.99
    )


def test_wide_table_is_projected_onto_two_principal_components():
    a, b, c = default_rng(0).normal(size=(3, 1000))
    x = np.c_[a, a + 0.1 * c, -a, b, b, c]
    std = nd.create_animation(nd.train(x, steps=1)).forward[-1].std(0)
    assert_close(std[1] / std[0], (2 / 3) ** 0.5, 0.03)


def test_constant_column_does_not_change_plot_scale():
    x = np.c_[default_rng(0).normal(size=(200, 2)), np.full(200, 7.3)]
    plotted = nd.create_animation(nd.train(x, steps=1, width=8)).forward[-1]
    assert_close(plotted.mean(0), 0, 1e-3)
    assert plotted.std(0).min() > 0.2


def test_single_column_jitter_is_independent_of_noise():
    model = nd.train(default_rng(0).normal(size=(9000, 1)), steps=1, width=8)
    assert abs(nd.create_animation(model).reverse[0].T.corrcoef()[0, 1]) < 0.05


def test_animation_without_data_uses_different_samples_for_each_process(tmp_path):
    train_small_model("walks").save(tmp_path / "m.pt")
    animation = nd.create_animation(nd.load(tmp_path / "m.pt"))
    assert (animation.forward[-1] - animation.reverse[-1]).abs().mean() > 0.02


def test_terminal_plot_resolves_two_rings_unless_blurred():
    def count_bands(x):
        rows = nd.render_density_text(x).splitlines()
        return [len(re.findall(r"\S+", row)) for row in rows[len(rows) // 2 - 3 :][:6]]

    rings = nd.toy_points("circles", 14_000)
    assert np.median(count_bands(rings)) == 4
    blurred = nd.toy_points("circles", 100_000) + default_rng(0).normal(0, 0.1, (100_000, 2))
    assert np.median(count_bands(blurred)) == 2
    first_row, *middle_rows, last_row = nd.render_density_text(
        np.array([[0, 1], [1, 0]])
    ).splitlines()
    assert (first_row, last_row) == ("▀", " " * 47 + "▄") and middle_rows == [""] * 22


@given(seeds)
@fewer_examples
def test_each_molecule_is_drawn_inside_its_grid_cell(seed):
    animation = nd.create_animation(train_small_model("walks"), seed)
    cells = torch.tensor([[x, y] for y in (2, 0, -2) for x in (-2, 0, 2)])[:, None]
    extents = [
        (3 * xy.view(9, 6, 2) - cells).abs().max()
        for xy in (animation.forward[-1], animation.reverse[-1])
    ]
    assert 0.8 < max(extents) < 0.98
    assert animation.bonds.tolist() == [[i, i + 1] for i in range(54) if i % 6 < 5]


# ---- demo ----------------------------------------------------------------------------------------


@parametrize("name", ["moons", "walks"])
def test_demo_server_serves_only_page_and_samples(name, monkeypatch):
    monkeypatch.setattr(nd, "get_plot_count", lambda transform, rows: 9)

    def fetch_path(path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else response.status

    with run_server(nd.create_demo_server(train_small_model(name), 0)) as port:
        assert "diffusion" in fetch_path("/") and "://" not in fetch_path("/")
        first, second = (json.loads(fetch_path(f"/sample?seed={seed}")) for seed in (1, 2))
        animation = nd.create_animation(train_small_model(name), 1)
        assert (
            first != second
            and len(first["forward"]) == len(first["reverse"])
            and len(first["sigma"]) > 16
        )
        assert_close(np.array(first["reverse"]) / 1000, animation.reverse.flatten(), 1.1e-3)
        assert fetch_path("/nanodiff.py") == fetch_path("/sample?seed=1&n=9") == 404
        assert fetch_path("/", Host="x") == 403
        with pytest.raises(ValueError, match="choose another --port"):
            nd.create_demo_server(train_small_model(name), port)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport=dict(width=700, height=320)), []
    page.on("pageerror", lambda error: errors.append(error))
    page.wait_for_note = lambda text: page.locator("#statusText", has_text=text).wait_for()
    yield page
    page.close()
    assert not errors


def has_drawn_pixels(page, canvas):
    return page.evaluate(
        f"{canvas}.getContext('2d').getImageData(0, 0, 900, 900).data.some(v => v)"
    )


def test_page_shows_loading_both_processes_and_connection_error(page, monkeypatch):
    ready, compute_animation = threading.Event(), nd.create_animation
    monkeypatch.setattr(
        nd, "create_animation", lambda *arguments: ready.wait(30) and compute_animation(*arguments)
    )
    with run_server(nd.create_demo_server(train_small_model("walks"), 0)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_note("Sampling")
        assert not page.is_visible("#pause")
        ready.set()
        page.wait_for_note("Forward")
        page.click("#pause")
        page.fill("#step", "3")
        assert has_drawn_pixels(page, "real") and not has_drawn_pixels(page, "generated")
        page.fill("#step", "64")
        page.wait_for_note("Reverse: step 32 of 32")
        assert has_drawn_pixels(page, "real") and has_drawn_pixels(page, "generated")
        page.click("#pause")
        assert page.inner_text("#pause") == "Pause"
    page.press("#generate", "Enter")
    page.wait_for_note("No response")
    assert page.inner_text("#pause") == "Play"
    assert page.evaluate("document.activeElement.id") == "generate"
    assert page.locator("#statusText").bounding_box()["y"] < 200


def test_vae_page_has_no_step_controls(page):
    with run_server(nd.create_demo_server(train_small_model("walks", method="vae"), 0)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_note("single step")
        assert "diffusion" not in page.inner_text("body")
        assert has_drawn_pixels(page, "generated")
        assert not page.is_visible("#pause") and not page.is_visible("#step")


def test_page_times_out_on_unresponsive_server(page, monkeypatch):
    monkeypatch.setattr(nd, "DEMO_PAGE", nd.DEMO_PAGE.replace("MS = 20000", "MS = 100"))
    page.route("**/sample*", lambda route: None)  # the request never gets a response
    with run_server(nd.create_demo_server(train_small_model("walks"), 0)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_note("No response")
        assert page.evaluate("timeoutMs") == 300
        page.unroute("**/sample*")
        page.evaluate("timeoutMs = 1e6; generate.click()")
        page.wait_for_note("Forward")
        assert page.evaluate("timeoutMs") < 1e6  # a response resets it
    page.evaluate("timeoutMs = 1e5; generate.click()")
    page.wait_for_note("still running")
    assert page.evaluate("timeoutMs") == 1e5  # a refused connection is not a slow model


def test_portrait_viewport_fits_both_canvases_at_over_half_width(page):
    page.set_viewport_size(dict(width=390, height=700))
    with run_server(nd.create_demo_server(train_small_model("walks"), 0)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_note("Forward")
        box = page.locator("#generated").bounding_box()
        assert box["width"] > 220 and box["y"] + box["height"] <= 700


def test_page_text_follows_model_after_server_restart(page, tmp_path, monkeypatch):
    monkeypatch.setattr(nd, "get_plot_count", lambda transform, rows: 9)
    train_small_model("walks").save(tmp_path / "<b>.pt")
    with run_server(nd.create_demo_server(train_small_model("moons"), 0)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_note("Forward")
        body_text = page.inner_text("body")
        assert (
            "edm on moons" in body_text and "Real data" in body_text and "molecule" not in body_text
        )
        assert "x axis: column 1. y axis: column 2." in body_text
    with run_server(nd.create_demo_server(nd.load(tmp_path / "<b>.pt"), port)):
        page.click("#generate")
        page.locator("#dataCaption", has_text="Other samples").wait_for()
        body_text = page.inner_text("body")
        assert (
            "<b>.pt" in body_text
            and "molecule" in body_text
            and not re.search("moons|copying", body_text)
        )


# ---- command line --------------------------------------------------------------------------------


def test_cli_without_arguments_prints_commands_and_example(run_cli):
    assert re.search("inspect .*train --data circles", run_cli(), re.S)


def test_script_ignores_broken_pipe_and_returns_exit_status(run_cli, monkeypatch):
    train_small_model("moons").save("m.pt")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert nd.main(["sample", "m.pt", "-n", "2"]) == 0
    monkeypatch.undo()
    monkeypatch.setattr(sys, "argv", ["nanodiff.py", "sample", "missing.pt"])
    monkeypatch.setattr(gc, "freeze", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(nd.__file__, run_name="__main__")


def test_commands_default_to_latest_run_and_require_force_to_overwrite(run_cli, monkeypatch):
    monkeypatch.setattr(nd.Model, "block_size", 256)
    summary = run_cli("train --data circles --steps 5 --width 4 --depth 1")
    assert re.search(
        r"█.*From 128 samples.*\nnovelty +\d.\d+ \(\d.\d+\) .* memorization", summary, re.S
    )
    assert "The model is in runs/001.pt" in summary
    assert "nn_accuracy" not in summary  # too few samples for this metric
    run_cli("train --data moons --steps 5 --method vae")
    assert [row["model"] for row in json.loads(run_cli("eval --json"))] == [
        str(Path("runs/002.pt"))
    ]
    assert re.search(r"network_calls +32 +1\n", run_cli("eval runs/001.pt runs/002.pt"))
    assert len(run_cli("sample -n 7").splitlines()) == 7
    for command in "sample", "inspect moons", "train --data moons --steps 1 --method vae":
        Path("existing.npy").write_text("existing")
        run_cli(command, "--out existing.npy", expected_error="add --force")
        assert Path("existing.npy").read_text() == "existing"
        run_cli(command, "--out existing.npy --force")
        assert Path("existing.npy").stat().st_size > 100


def test_sample_command_forwards_options(run_cli):
    model = train_small_model("walks")
    model.save("m.pt")
    option_sets = [
        {},
        dict(seed=3),
        dict(steps=5),
        dict(eta=0.0),
        dict(sampler="heun"),
        dict(rg=1.0),
    ]
    outputs = [
        run_cli("sample m.pt -n 2", *(f"--{key} {value}" for key, value in options.items()))
        for options in option_sets
    ]
    assert len(set(outputs)) == len(option_sets)
    for output, options in zip(outputs, option_sets):
        assert (
            np.loadtxt(io.StringIO(output), delimiter=",")
            == model.sample(2, **options).reshape(2, -1)
        ).all()
    etas = [
        nd.override_sampler(model.config, name, None, None).eta
        for name in ("dpmpp", "heun", "ancestral")
    ]
    assert etas == [model.config.eta, 0, 1]


def test_help_lists_defaults_and_negated_flags(run_cli, capsys):
    with pytest.raises(SystemExit):
        nd.main(["train", "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    for expected_text in (
        "optimizer steps (default: depends on the data)",
        "or data (default: 3,1,3)",
        "--no-scale",
        "DDPM: --timesteps",
    ):
        assert expected_text in help_text


def test_inspect_describes_and_saves_parsed_data(run_cli, monkeypatch):
    lines = run_cli("inspect moons --out x.npy").splitlines()
    assert lines[:4] == ["kind: points", "examples: 2000", "shape: (2,)", "held_out: 200"]
    assert (np.load("x.npy") == nd.toy_points("moons")).all()
    monkeypatch.setattr(nd, "MAX_OUTPUT_VALUES", 3999)
    run_cli("inspect moons --out y.npy", expected_error="too many examples")


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt. A background job inherits SIG_IGN from its shell."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_demo_trains_on_circles_if_no_model_exists(run_cli, monkeypatch, default_sigint_handler):
    model = train_small_model("moons")  # calls nd.train, so it must precede the patch
    trained_sources = []
    monkeypatch.setattr(
        nd,
        "train",
        lambda data, out, resume: trained_sources.append(data) or model.save(out),
    )
    monkeypatch.setattr(
        nd, "get_rank_and_world_size", lambda: (1, 2)
    )  # a nonzero rank prints no metrics
    monkeypatch.setattr(nd.ThreadingHTTPServer, "serve_forever", lambda _: raise_sigint())
    for _ in range(2):
        assert "open http://127.0.0.1:" in run_cli("demo --port 0", expected_status=130)
    assert trained_sources == ["circles"]


def test_train_logs_method_network_noise_levels_and_sampler(run_cli, at_step_5):
    run_cli(f"train --data moons --method ddpm {TINY_OPTIONS}")
    assert re.search(r"ddpm .* FourierMLP \([\d,]+ parameters, width 8, depth 1\)", run_cli.stderr)
    assert "sigma from 44.7 to 0.022, sampled in 100 ancestral steps at eta 1" in run_cli.stderr
    run_cli("train --data moons --schedule linear", expected_error="it needs --method ddpm")


def test_train_logs_noise_variance_per_level_before_first_step(run_cli, at_step_5):
    run_cli(f"train --data chains {TINY_OPTIONS}")
    pattern = r"chain +noise variance 0\.3\d+ expected, 0\.[23]\d+ measured"
    assert re.search(pattern + ".*step", run_cli.stderr, re.S)


@parametrize(
    "command, message",
    [
        ("train", "give --data"),
        ("train --data two.npz", r"\['a', 'b'\]"),
        ("train --data cirles", "cirles is not a file, nor circles"),
        ("train --data moons --steps 0", "--steps must be positive"),
        ("train --data moons --lr nan", "--lr must be"),
        ("train --data moons --lr 1e9", "at most 1"),
        ("train --data moons --latent 3", "--latent does not apply"),
        ("train --data chains --method edm --network mlp --pair-layers 1", "does not apply"),
        ("train --data moons --residues 8", "apply only"),
        ("train --data moons --method multiscale", "does not apply to points"),
        ("train --data moons --device abacus", "not available"),
        ("train --data moons --out two.npz/m.pt", "cannot write"),
        ("train --data two.npz --out two.npz --force", "it is the data"),
        ("train --data chains --weights 1,1,0", "last above 0"),
        ("train --data chains --width 8192", "would not fit in memory"),
        ("sample", "no model under runs"),
        ("train --resume", "no run under runs"),
        ("sample m.pt --colour red", "unrecognized .* --help"),
        ("sample m.pt --device abacus", "not available"),
        ("sample m.pt -n 1000000000", "limit"),
        ("sample m.pt --rg 1", "--rg does not apply to points"),
        ("sample m.pt --out x.pdb", "must end in"),
        ("sample m.pt --sampler ipndm --eta 1", "from 0 to 0 for ipndm"),
        ("plot m.pt", "pip install matplotlib"),
        ("inspect x.pdb", "pip install gemmi"),
    ],
)
def test_invalid_commands_report_one_line_error(run_cli, monkeypatch, command, message):
    np.savez("two.npz", a=[1], b=[2])
    train_small_model("moons").save("m.pt")
    Path("x.pdb").touch()
    for name in "matplotlib.figure", "gemmi":
        monkeypatch.setitem(sys.modules, name, None)
    run_cli(command, expected_error=message)
    assert not nd.find_newest_run()
