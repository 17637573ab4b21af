"""nanodiff: diffusion models for points, polymers and proteins, in one file.

Each part depends only on the parts above it, so the file can be cut after any of them:
1. Three methods.  2. Faster training and sampling.  3. The trainer.  4. Molecules.
5. File formats.  6. Evaluation.  7. The command line.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, float64, nn
from torch.nn import functional as F

# ==== 1. Three methods ============================================================================
# Read this part to learn diffusion, starting at DDPM, or copy it to use with your own network.
#
# Enough Gaussian noise turns any data into pure noise. A network learns to remove the noise at
# every level. Under squared error its optimum is the mean of the clean data given the noisy input,
# which at high noise is blurry. So sampling starts from pure noise, takes a small step towards that
# mean, and repeats. Usage: method = EDM(net), train on method.loss(x), then method.sample(shape).
#
# x is a batch (B, ...) of any shape and eps ~ N(0, I). Data at noise level sigma is x + sigma eps.
# A denoiser D(x + sigma eps, sigma) estimates x. The network is any net(x, t) whose output has the
# shape of x, where t (B,) encodes the noise level. Conditions, such as y=labels, are forwarded to
# it. The shared base class comes first, and helper functions follow the samplers.


def accept_keyword(name: str, function: Callable) -> Callable:
    """Let a method take the keyword `name`, which becomes an attribute for that call alone."""

    @wraps(function)
    def call(self: nn.Module, *args: object, **kwargs: object) -> object:
        value = kwargs.pop(name, None)
        method = self if value is None else copy_with(self, **{name: value})
        return function(method, *args, **kwargs)

    return call


accept_generator = partial(accept_keyword, "generator")
accept_levels = partial(accept_keyword, "levels")


class default_property:
    """A property that is computed at each access, unless a value has been assigned to it."""

    def __init__(self, compute: Callable) -> None:
        self.compute = compute

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


class Diffusion(nn.Module):
    """The base of all methods. It wraps net(x, t), and `sample` defaults to `sampler`, `steps`."""

    loss: Callable[..., Tensor]  # of a batch x
    denoise: Callable[..., Tensor]  # D(noisy, sigma), with one sigma or one for each example
    get_sigmas: Callable[[int], list[float]]  # steps -> that many levels, descending, and then 0
    scale_initial_noise: Callable[[Tensor, float], Tensor]  # (eps, sigma) -> the initial state
    generator: torch.Generator | None = None

    def __init__(self, net: nn.Module, sampler: Sampler, steps: int) -> None:
        super().__init__()
        self.net = net
        self.sampler = sampler
        self.steps = steps

    @default_property
    def rng(self) -> object:
        """The source of randn, randn_like and randint. A generator draws on its own device."""
        if self.generator is None:
            return torch
        randn = partial(torch.randn, generator=self.generator, device=self.generator.device)
        rng = SimpleNamespace(randn=randn, randint=partial(torch.randint, **randn.keywords))
        rng.randn_like = lambda x: randn(x.shape).to(x)
        return rng

    def forward(self, x: Tensor, **kwargs: object) -> Tensor:
        """Return `loss(x)`. DistributedDataParallel and torch.compile act on this call."""
        return self.loss(x, **kwargs)

    @accept_generator
    def noise(self, x: Tensor) -> Tensor:
        """Draw eps with the shape of x. Training and sampling both use this."""
        return self.rng.randn_like(x)

    def predict(self, x: Tensor, t: Tensor, **conditions: Tensor) -> Tensor:
        """Call the network in the lowest precision of its parameters, and return x's dtype."""
        check_batch(x, conditions)
        dtypes = {p.dtype for p in self.parameters() if p.is_floating_point()} or {x.dtype}
        dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        if t.is_floating_point():
            t = t.to(dtype)
        is_mixed = len(dtypes) > 1 and dtype.itemsize == 2
        with torch.autocast(x.device.type, dtype) if is_mixed else nullcontext():
            output = self.net(x.to(dtype), t, **conditions)
        return self.merge_net_outputs(output, x)  # only multiscale EDM has more than one

    def merge_net_outputs(self, output: Tensor, x: Tensor) -> Tensor:
        if output.shape != x.shape:  # it could broadcast, and training would silently go wrong
            raise ValueError(f"net returned shape {[*output.shape]}, expected {[*x.shape]}")
        return output.to(x.dtype)

    def compute_example_costs(self, error: Tensor) -> Tensor:
        return error.square().reshape(len(error), -1).mean(1)  # (B,), the mean squared errors

    def cost(self, error: Tensor) -> Tensor:
        """Return the scalar loss for the scaled error (B, ...)."""
        return self.compute_example_costs(error).mean()

    def reduce_error(self, error: Tensor, reduction: str) -> Tensor:
        if reduction == "mean":
            return self.cost(error)
        if reduction != "none":
            raise ValueError(f"reduction must be 'mean' or 'none', got {reduction!r}")
        if type(self).cost is not Diffusion.cost or "cost" in vars(self):
            raise TypeError("reduction='none' would skip cost: override compute_example_costs")
        return self.compute_example_costs(error)

    def wrap_sampling_denoiser(self, D: Denoiser) -> Denoiser:
        return D  # multiscale EDM adds rotation and alignment

    @torch.no_grad()
    def sample_trajectory(
        self, shape: Sequence[int], steps: int, sampler: Sampler, eta: float, D: Denoiser
    ) -> Trajectory:
        """Yield the initial noise, and then the state after each step down to sigma = 0."""
        if steps < 1 or eta < 0:
            raise ValueError(f"steps must be at least 1 and eta at least 0, got {steps} and {eta}")
        sigmas = self.get_sigmas(steps)
        was_training = {module: module.training for module in self.modules()}
        try:
            self.eval()
            x = self.scale_initial_noise(self.noise(create_zeros(shape, self)), sigmas[0])
            yield x
            yield from sampler(self.wrap_sampling_denoiser(D), x, sigmas, self.noise, eta)
        finally:
            for module, training in was_training.items():
                module.training = training

    @accept_generator
    def sample(
        self,
        shape: Sequence[int],
        steps: int | None = None,
        sampler: Sampler | None = None,
        eta: float = 0,
        denoiser: Denoiser | None = None,
        **conditions: Tensor,
    ) -> Tensor:
        """Return samples of `shape` (B, ...), on the network's device and in at least float32.

        Args:
            steps, sampler: Such as 20 and `ipndm`. The defaults are those of the method's paper.
            eta: How much noise each step adds. See the sampler's docstring.
            denoiser: D(x, sigma, **conditions), to use instead of `self.denoise`.
            generator: A torch.Generator, to draw from instead of torch's global state.
            conditions: Forwarded to the denoiser. The network runs in eval mode.
        """
        check_batch(torch.empty(0), conditions)
        D = partial(denoiser or self.denoise, **conditions)
        steps = self.steps if steps is None else steps
        return last(self.sample_trajectory(shape, steps, sampler or self.sampler, eta, D))


# ---- DDPM: Ho, Jain & Abbeel 2020, arXiv:2006.11239 ----------------------------------------------
# Step t scales the data and adds noise: x_t = sqrt(1 - beta_t) x_{t-1} + sqrt(beta_t) z (eq. 2).
# Steps compose, so training can jump to any of them. With alpha_bar_t = prod_{s<=t} (1 - beta_s),
#     x_t = sqrt(alpha_bar_t) x + sqrt(1 - alpha_bar_t) eps                                (eq. 4)
# Divided by sqrt(alpha_bar_t), that is x + sigma_t eps: sigma_t^2 = 1 / alpha_bar_t - 1.


def betas(schedule: str, T: int) -> Tensor:
    """Return the variances (T,) of the schedule "textbook", "linear" or "cosine", in float64."""
    time = torch.linspace(0, 1, T + 1, dtype=float64)
    if schedule == "textbook":  # the paper's, for T = 1000: a smaller T leaves signal in x_T
        return torch.linspace(1e-4, 0.02, T, dtype=float64)
    if schedule == "linear":  # the paper's alpha_bar curve, resampled at any T
        alpha_bar = (-0.1 * time - 19.9 * time**2 / 2).exp()
    elif schedule == "cosine":
        # After arXiv:2102.09672, eq. 17, whose angle runs from 0.0125 to pi / 2. This one runs from
        # 0.008 to where alpha_bar = 5e-4, so that no beta needs clipping.
        angle = 0.008 + time * (math.acos(math.sqrt(5e-4)) - 0.008)
        alpha_bar = angle.cos() ** 2
    else:
        raise ValueError(f"schedule must be textbook, linear or cosine, got {schedule!r}")
    return 1 - alpha_bar[1:] / alpha_bar[:-1]


class DDPM(Diffusion):
    """DDPM: net(x_t, t) predicts the noise eps in x_t (B, ...) at timesteps t (B,) in 0 .. T - 1.

    `beta` (T,) is the noise schedule, such as `betas("cosine", 100)`, and by default the paper's.
    """

    def __init__(self, net: nn.Module, beta: Tensor | None = None) -> None:
        beta = betas("textbook", 1000) if beta is None else beta
        if beta.min() <= 0 or beta.max() >= 1:  # sigma would repeat, or be infinite
            raise ValueError(f"beta must be in (0, 1), got {beta.min():g} to {beta.max():g}")
        super().__init__(net, sampler=ancestral, steps=len(beta))  # algorithm 2
        self.T = len(beta)
        self.set_extra_state((1 / (1 - beta.cpu().double()).cumprod(0) - 1).sqrt())

    def get_extra_state(self) -> Tensor:
        return self.sigmas.clone()  # for `state_dict`; .bfloat16() would round a buffer

    def set_extra_state(self, sigmas: Tensor) -> None:
        if len(sigmas) != self.T:
            self.T = self.steps = len(sigmas)
        self.sigmas = sigmas.to("cpu", float64, copy=True)  # (T,), increasing
        self.alpha_bar = 1 / (1 + self.sigmas**2)  # decreasing from 1 towards 0

    @accept_generator
    def loss(
        self,
        x: Tensor,
        t: Tensor | int | None = None,
        noise: Tensor | None = None,
        reduction: str = "mean",
        **conditions: Tensor,
    ) -> Tensor:
        """Algorithm 1: add the noise of timestep t to x (B, ...), and predict it.

        t is an int or (B,), and random by default. The other arguments are as for `EDM.loss`.
        """
        check_batch(x, conditions)
        t = self.rng.randint(self.T, (len(x),)) if t is None else torch.as_tensor(t)
        t = t.cpu().expand(len(x))
        eps = self.noise(x) if noise is None else noise
        signal_scale = per_example(self.alpha_bar[t].sqrt(), x)
        noise_scale = per_example((1 - self.alpha_bar[t]).sqrt(), x)
        x_t = signal_scale * x + noise_scale * eps  # eq. 4
        predicted_eps = self.predict(x_t, t.to(x.device), **conditions)
        target = self.get_target(x, eps, t)  # eps, unless a subclass changes it
        return self.reduce_error(predicted_eps - target, reduction)  # eq. 14

    def get_target(self, x: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        return eps

    def denoise(self, noisy: Tensor, sigma: Tensor | float, **conditions: Tensor) -> Tensor:
        """Estimate x from noisy (B, ...) at sigma, a float or (B,), as every sampler requires."""
        sigma = per_example(sigma, noisy)
        x_t = noisy / (1 + sigma**2).sqrt()  # since alpha_bar = 1 / (1 + sigma^2)
        t = self.sigma_to_t(sigma).expand(len(noisy))
        return noisy - sigma * self.predict(x_t, t, **conditions)

    def sigma_to_t(self, sigma: Tensor) -> Tensor:
        """Return the timestep (B,) whose noise level is nearest to each sigma, in ln(sigma)."""
        return (self.sigmas.to(sigma) / sigma.view(-1, 1)).log().abs().argmin(1)

    def get_sigmas(self, steps: int) -> list[float]:
        """Return `steps` trained levels, then 0. Uniform t would leave large gaps in ln(sigma)."""
        if steps > self.T:
            raise ValueError(f"steps must be at most T = {self.T}, got {steps}")
        log_sigmas = self.sigmas.log()
        targets = torch.linspace(log_sigmas[-1], log_sigmas[0], steps + 1)
        for target in targets[:-1]:  # 0 replaces the lowest
            log_sigmas[(log_sigmas - target).abs().argmin()] = math.inf  # selected, and only once
        return [*self.sigmas[log_sigmas.isinf()].flip(0).tolist(), 0.0]

    def scale_initial_noise(self, eps: Tensor, sigma: float) -> Tensor:
        return math.sqrt(1 + sigma**2) * eps  # x_T = eps, divided by sqrt(alpha_bar)


# ---- EDM: Karras, Aittala, Aila & Laine 2022, arXiv:2206.00364 -----------------------------------
# sigma is continuous and the data is not scaled. Predicting eps multiplies the network's error by
# sigma, and predicting x ignores a nearly clean input, so EDM interpolates between the two:
#     D(noisy, sigma) = c_skip noisy + c_out net(c_in noisy, c_noise)                      (eq. 7)


def precondition(sigma: Tensor, sigma_data: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """Return table 1's c_skip, c_out and c_in, shaped as sigma, for centered data of that std."""
    variance = sigma**2 + sigma_data**2  # of the noisy data
    c_skip = sigma_data**2 / variance  # c_skip noisy is the best linear estimate of x
    c_out = sigma * sigma_data / variance.sqrt()  # the std of that estimate's error
    c_in = 1 / variance.sqrt()  # gives the network's input variance 1
    return c_skip, c_out, c_in


def karras_grid(steps: int, least: float, most: float, rho: float = 7) -> list[float]:
    """Eq. 5: return `steps` sigmas from `most` to `least`, then 0. Higher `rho` favors low ones."""
    roots = torch.linspace(most ** (1 / rho), least ** (1 / rho), steps, dtype=float64)
    return [*(roots**rho).tolist(), 0.0]


class EDM(Diffusion):
    """EDM: the network predicts the residual of the best linear estimate of x.

    Args:
        net: Called as net(c_in noisy, t), where t (B,) is ln(sigma) / 4.
        sigma_data: The std of the data, which must be centered.
        noise_levels: Any of sigma_min, sigma_max, P_mean and P_std, in the data's units. Sampling
            runs from sigma_max to sigma_min, and training draws ln(sigma) ~ N(P_mean, P_std^2).
    """

    saved_attributes: tuple[str, ...] = "sigma_data", "sigma_min", "sigma_max", "P_mean", "P_std"
    # Table 1's values are for sigma_data = 0.5. They scale with sigma_data unless assigned.
    sigma_min = default_property(lambda self: 0.002 * self.sigma_data / 0.5)
    sigma_max = default_property(lambda self: 80 * self.sigma_data / 0.5)
    P_mean = default_property(lambda self: -1.2 + math.log(self.sigma_data / 0.5))
    P_std = 1.2

    def __init__(self, net: nn.Module, sigma_data: float = 0.5, **noise_levels: float) -> None:
        super().__init__(net, sampler=heun, steps=18)  # algorithm 1
        self.sigma_data = sigma_data
        for name, value in noise_levels.items():
            if name not in EDM.saved_attributes:
                raise TypeError(f"unexpected keyword argument {name!r}")
            setattr(self, name, value)

    def get_extra_state(self) -> Tensor:
        """Return one row per saved attribute. A scalar is repeated, since some have 3 values."""
        values = [getattr(self, name) for name in self.saved_attributes]
        return torch.stack([torch.as_tensor(v, dtype=float64).cpu().expand(3) for v in values])

    def set_extra_state(self, state: Tensor) -> None:
        for name, row in zip(self.saved_attributes, state.tolist(), strict=True):
            value = row if isinstance(getattr(self, name), Sequence) else row[0]
            if value != getattr(self, name):  # so that defaults keep following sigma_data
                setattr(self, name, value)

    def denoise(self, noisy: Tensor, sigma: Tensor | float, **conditions: Tensor) -> Tensor:
        """Eq. 7: estimate x from noisy (B, ...) at sigma, a float or (B,)."""
        sigma = per_example(sigma, noisy)
        c_skip, c_out, c_in = precondition(sigma, self.sigma_data)
        c_noise = sigma.log().flatten().expand(len(noisy)) / 4  # the network's t
        return c_skip * noisy + c_out * self.predict(c_in * noisy, c_noise, **conditions)

    @accept_generator
    def loss(
        self,
        x: Tensor,
        sigma: Tensor | float | None = None,
        noise: Tensor | None = None,
        reduction: str = "mean",
        **conditions: Tensor,
    ) -> Tensor:
        """Eq. 8: add noise to x (B, ...), denoise it, and return the weighted squared error.

        Args:
            sigma, noise: A float or (B,), and eps as `self.noise` returns it. Random by default.
            reduction: "mean" returns a scalar, and "none" one loss per example, (B,).
            generator, conditions: A torch.Generator to draw from, and keywords for the network.
        """
        check_batch(x, conditions)
        sigma = self.draw_sigma(x) if sigma is None else per_example(sigma, x)
        eps = self.noise(x) if noise is None else noise
        noisy = x + sigma * eps
        denoised = self.denoise(noisy, sigma, **conditions)
        target = self.get_target(x, noisy, sigma, denoised)  # x, unless a subclass changes it
        return self.reduce_error(self.scale_error(denoised - target, sigma), reduction)

    def scale_error(self, error: Tensor, sigma: Tensor) -> Tensor:
        """The paper's lambda = 1 / c_out^2 weights the network's error equally at every sigma."""
        _, c_out, _ = precondition(sigma, self.sigma_data)
        return error / c_out

    def get_target(self, x: Tensor, noisy: Tensor, sigma: Tensor, denoised: Tensor) -> Tensor:
        return x

    def draw_sigma(self, x: Tensor) -> Tensor:
        log_sigma = self.P_mean + self.P_std * self.rng.randn(len(x))
        return per_example(log_sigma.exp(), x)

    def get_sigmas(self, steps: int) -> list[float]:
        return karras_grid(steps, self.sigma_min, self.sigma_max)

    def scale_initial_noise(self, eps: Tensor, sigma: float) -> Tensor:
        return sigma * eps  # at sigma_max the data is negligible


# ---- samplers ------------------------------------------------------------------------------------
# Here x is the noisy state (B, ...). A sampler integrates it along the noise levels `sigmas` with
# the denoiser D(x, sigma), and yields it after each step. `noise(x)` draws eps, and `eta` sets how
# much of it a step adds. Every sampler works with every method. For few steps, use ipndm.

type Denoiser = Callable[[Tensor, float], Tensor]
type NoiseFn = Callable[[Tensor], Tensor]
type Trajectory = Iterator[Tensor]
type Sampler = Callable[[Denoiser, Tensor, list[float], NoiseFn, float], Trajectory]


def ancestral(
    D: Denoiser, x: Tensor, sigmas: list[float], noise: NoiseFn = torch.randn_like, eta: float = 0
) -> Trajectory:
    """DDPM's algorithm 2: remove a fraction of the predicted noise, and add new noise.

    Yields x (B, ...) at each of sigmas[1:], from one call of D(x, sigma) per step. The variance of
    `noise` (section 3.2) is beta_tilde at eta = 0, and beta at eta = 1, which needs small steps.
    """
    for sigma, sigma_next in pairwise(sigmas):
        # Convert to the paper's variables. The next level is its timestep t - 1.
        alpha_bar = 1 / (1 + sigma**2)
        alpha_bar_next = 1 / (1 + sigma_next**2)
        beta = 1 - alpha_bar / alpha_bar_next
        x_t = math.sqrt(alpha_bar) * x
        eps = (x - D(x, sigma)) / sigma
        x_next = (x_t - beta / math.sqrt(1 - alpha_bar) * eps) / math.sqrt(1 - beta)  # eq. 11
        if sigma_next > 0:  # eq. 11 is only the mean of x_{t-1}
            beta_tilde = beta * (1 - alpha_bar_next) / (1 - alpha_bar)  # eq. 7: given x
            variance = beta**eta * beta_tilde ** (1 - eta)
            x_next = x_next + math.sqrt(variance) * noise(x)
        x = x_next / math.sqrt(alpha_bar_next)  # convert back
        yield x


def euler(
    D: Denoiser, x: Tensor, sigmas: list[float], noise: NoiseFn = torch.randn_like, eta: float = 0
) -> Trajectory:
    """Euler's method for dx/dsigma = (x - D) / sigma = eps (EDM, eqs. 1 and 3).

    Yields x (B, ...) at each of sigmas[1:], from one call of D(x, sigma) per step. This is also
    DDIM (arXiv:2010.02502), whose eta, from 0 to 1, replaces part of eps by new `noise`.
    """
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be from 0 to 1 for euler, got {eta}")
    for sigma, sigma_next in pairwise(sigmas):
        derivative = (x - D(x, sigma)) / sigma
        new_fraction = eta**2 * (1 - (sigma_next / sigma) ** 2)  # of sigma_next^2: DDIM's eq. 16
        x = x + (sigma_next * math.sqrt(1 - new_fraction) - sigma) * derivative
        if new_fraction * sigma_next > 0:
            x = x + sigma_next * math.sqrt(new_fraction) * noise(x)
        yield x


def heun(
    D: Denoiser, x: Tensor, sigmas: list[float], noise: NoiseFn = torch.randn_like, eta: float = 0
) -> Trajectory:
    """EDM's algorithm 1: an Euler step, corrected with the derivative at its end.

    Yields x (B, ...) at each of sigmas[1:], from two calls of D(x, sigma) per step. eta > 0 gives
    algorithm 2, which first adds `noise` ("churn"). The paper raises sigma by a fixed factor. This
    raises it by eta steps of the grid, limited to the paper's factor sqrt(2) and to sigmas[0].
    """
    for sigma, sigma_next in pairwise(sigmas):
        if eta > 0 and sigma_next > 0:
            factor = min((sigma / sigma_next) ** eta, math.sqrt(2))
            sigma_hat = min(factor * sigma, sigmas[0])
            x = x + math.sqrt(sigma_hat**2 - sigma**2) * noise(x)
            sigma = sigma_hat
        derivative = (x - D(x, sigma)) / sigma
        if sigma_next > 0:
            x_euler = x + (sigma_next - sigma) * derivative
            derivative_next = (x_euler - D(x_euler, sigma_next)) / sigma_next
            derivative = (derivative + derivative_next) / 2
        x = x + (sigma_next - sigma) * derivative
        yield x


def dpmpp(
    D: Denoiser, x: Tensor, sigmas: list[float], noise: NoiseFn = torch.randn_like, eta: float = 0
) -> Trajectory:
    """DPM-Solver++(2M), arXiv:2211.01095: a second-order multistep solver.

    Yields x (B, ...) at each of sigmas[1:], from one call of D(x, sigma) per step. eta = 0 is the
    paper's algorithm 2, and eta = 1 its stochastic form. A larger eta resamples more `noise`.
    """
    old_denoised = None
    old_h = math.nan  # undefined at the first step
    for sigma, sigma_next in pairwise(sigmas):
        if sigma_next == 0:  # at sigma = 0 the state is the denoised estimate
            yield D(x, sigma)
            return
        h = math.log(sigma / sigma_next)  # the step size in ln(sigma)
        denoised = denoised_midpoint = D(x, sigma)
        if old_denoised is not None:  # extrapolate linearly to the step's midpoint
            denoised_midpoint = denoised + (denoised - old_denoised) * (h / (2 * old_h))
        noise_retention = math.exp(-eta * h)  # the fraction of the old noise that remains
        # The denoised estimate, plus the remaining old noise scaled to sigma_next
        x = torch.lerp(denoised_midpoint, x, noise_retention * sigma_next / sigma)
        if eta > 0:
            x = x + sigma_next * math.sqrt(1 - noise_retention**2) * noise(x)
        old_denoised = denoised
        old_h = h
        yield x


def ipndm(
    D: Denoiser, x: Tensor, sigmas: list[float], noise: NoiseFn = torch.randn_like, eta: float = 0
) -> Trajectory:
    """iPNDM, arXiv:2204.13902: an Adams-Bashforth step from the latest derivatives.

    Yields x (B, ...) at each of sigmas[1:], from one call of D(x, sigma) per step. eta must be 0.
    """
    if eta != 0:
        raise ValueError(f"eta must be 0 for ipndm, which adds no noise, got {eta}")
    adams_bashforth = [1], [3, -1], [23, -16, 5], [55, -59, 37, -9]  # newest derivative first
    order = 4 if len(sigmas) - 1 > 15 else 3  # order 4 overshoots on large steps
    derivatives: deque[Tensor] = deque(maxlen=order)
    for sigma, sigma_next in pairwise(sigmas):
        derivatives.appendleft((x - D(x, sigma)) / sigma)
        coefficients = adams_bashforth[len(derivatives) - 1]
        extrapolated = sum(c * d for c, d in zip(coefficients, derivatives)) / sum(coefficients)
        x = x + (sigma_next - sigma) * extrapolated
        yield x


# ---- a small network, and helpers ----------------------------------------------------------------


class Sinusoids(nn.Module):
    """Embed t (B,) as sines and cosines (B, embedding_dim), at frequencies in radians per unit.

    Over the range of t, the lowest should advance the phase by about 1, and the highest by 25.
    """

    def __init__(self, embedding_dim: int, min_frequency: float, max_frequency: float) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        exponents = math.log10(max_frequency), math.log10(min_frequency)
        self.omega = nn.Buffer(torch.logspace(*exponents, (embedding_dim + 1) // 2))

    def forward(self, t: Tensor) -> Tensor:
        phase = t[:, None] * self.omega
        return torch.cat([phase.sin(), phase.cos()], 1)[:, : self.embedding_dim]


class MLP(nn.Module):
    """A net(x, t) of `depth` ReLU layers of `width`, on an example's `dim` values and embed(t)."""

    def __init__(self, dim: int, embed: Sinusoids | nn.Embedding, width: int, depth: int) -> None:
        super().__init__()
        self.embed = embed
        widths = [dim + embed.embedding_dim] + [width] * depth
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.head = nn.Linear(width, dim)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h = torch.cat([x.flatten(1), self.embed(t)], 1)
        for layer in self.layers:
            h = layer(h).relu()
        return self.head(h).view(x.shape)


def upcast(x: Tensor) -> Tensor:
    """Return x in at least float32, since 16 bits would round small steps away."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_example(values: Tensor | float, x: Tensor) -> Tensor:
    """Reshape a float or (B,) values to (B, 1, ...) on x's device, in at least float32."""
    one = upcast(x.new_ones(()))
    if not isinstance(values, float):  # torch.compile would specialize as_tensor on each float
        values = torch.as_tensor(values).to(one)
    return (one * values).view(-1, *[1] * (x.ndim - 1))


def create_zeros(shape: Sequence[int], module: nn.Module) -> Tensor:
    """Return zeros on the module's device, in at least float32."""
    return upcast(next(module.parameters(), torch.empty(0)).new_zeros(shape))


def check_batch(x: Tensor, conditions: dict) -> None:
    """Reject integer data, and a method's own keywords that would reach the network."""
    if not x.is_floating_point():
        raise TypeError(f"x must be floating point, got {x.dtype}: convert and center it first")
    for name in "sigma", "t", "noise", "reduction", "generator", "levels":
        if name in conditions:
            raise TypeError(f"this call cannot use {name}=, which is never passed to the network")


def copy_with[M: nn.Module](module: M, **attributes: object) -> M:
    """Return a shallow copy that shares the module's parameters, but has these attributes."""
    module = copy.copy(module)
    vars(module).update(attributes)  # setattr would write to the shared dictionary of submodules
    return module


def last(states: Trajectory) -> Tensor:
    """Exhaust a sampler's iterator, and return its final state (B, ...): the samples."""
    return deque(states, maxlen=1).pop()


# ---- alignment: Kabsch 1976 ----------------------------------------------------------------------
# The rest of part 1 is for molecules, where x is (B, N atoms, d). Optional `weights` (B, N) are per
# atom. An atom of weight 0, such as padding, has no effect on the others, even if it is NaN.


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in at least float32, even under autocast, which would distort bond lengths."""
    with nullcontext() if a.is_meta else torch.autocast(a.device.type, enabled=False):
        return upcast(a) @ b.to(upcast(a))


def centre(x: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return x (..., N, d) minus each example's centroid, weighted by `weights` (..., N)."""
    if weights is None:
        return x - x.mean(-2, keepdim=True)
    w = weights.to(upcast(x))[..., None]
    return x - (w * x.where(w > 0, 0)).sum(-2, keepdim=True) / w.sum(-2, keepdim=True)


def kabsch(x: Tensor, onto: Tensor, weights: Tensor | None = None) -> Tensor:
    """Rotate and translate x (..., N, d) to minimize its weighted squared distance from `onto`.

    It never reflects x, and no gradient flows through the fit. The result is at least float32.
    """
    x = centre(upcast(x), weights)
    w = x.new_ones(1) if weights is None else weights.to(x)[..., None]
    onto = upcast(onto).detach().where(w > 0, 0)
    centered_onto = centre(onto, weights)
    covariance = matmul_fp32(x.detach().where(w > 0, 0).mT, w * centered_onto)  # (..., d, d)
    u, _, vt = torch.linalg.svd(covariance.cpu().double())
    u[..., -1] *= (u @ vt).det().sign()[..., None]  # if u vt reflects, flip the weakest axis
    return matmul_fp32(x, (u @ vt).to(x)) + (onto - centered_onto)


def draw_rotations(x: Tensor, rng: Any) -> Tensor:
    """Draw one uniform rotation (B, d, d) per example of x (arXiv:math-ph/0609050)."""
    q, r = torch.linalg.qr(rng.randn(len(x), x.shape[2], x.shape[2]).cpu())
    q = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
    q[..., -1] *= q.det().sign()[..., None]  # make reflections rotations
    return q.to(upcast(x))


def wrap_random_rotation(D: Denoiser, rng: object, weights: Tensor | None = None) -> Denoiser:
    """Return a denoiser that centers and randomly rotates x for D, and rotates the output back."""

    def denoise(x: Tensor, sigma: float) -> Tensor:
        rotation = draw_rotations(x, rng)
        denoised = D(matmul_fp32(centre(x, weights), rotation), sigma)
        return matmul_fp32(centre(denoised, weights), rotation.mT)

    return denoise


# ---- multiscale EDM ------------------------------------------------------------------------------
# A protein is atoms in residues in chains. Independent noise on n atoms moves their centroid by
# only sigma / sqrt(n), so chain positions are determined at a sigma that training rarely draws.
# Correlated noise moves whole groups instead. Each chain, residue and atom draws an offset z:
#     eps[atom] = sqrt(w_chain) z[its chain] + sqrt(w_residue) z[its residue] + sqrt(w_atom) z[atom]
# Normalized weights w give eps variance 1. EDM and the samplers hold for any fixed Gaussian noise.


def renumber_labels(labels: Tensor) -> Tensor:
    """Replace labels (..., N) by their rank among the distinct labels of the same example."""
    values, order = labels.sort()
    ranks = (values.diff(prepend=values[..., :1]) != 0).cumsum(-1)
    return ranks.scatter(-1, order, ranks)


def compute_group_means(x: Tensor, group: Tensor) -> Tensor:
    """Replace each atom of x by the mean of its group. `group` (B, N) or (N,) counts from 0."""
    index = group.to(x.device)[..., None].expand_as(x)
    return x.scatter_reduce(1, index, x, "mean", include_self=False).gather(1, index)


class Levels(nn.Module):
    """Decompose positions (B, N, d) by each atom's integer `chain` and `residue` labels.

    `mask` is False on padding. Each of the three is (B, N), or (N,) if all examples share it.
    """

    def __init__(self, chain: Tensor, residue: Tensor, mask: Tensor | None = None) -> None:
        super().__init__()
        mask = torch.ones_like(chain).bool() if mask is None else mask.bool()
        shapes = chain.shape, residue.shape, mask.shape
        N = chain.shape[-1]
        if not set(shapes) <= {max(shapes, key=len), (N,)} or (N and not mask.any(-1).all()):
            raise ValueError(f"labels must be (B, N) or (N,), with an atom in each, got {shapes}")
        # Padding becomes a chain of its own, the last. Residue numbers may restart in each chain.
        chain = renumber_labels(renumber_labels(chain).where(mask, N))
        residue = renumber_labels(N * chain + mask * renumber_labels(residue))
        self.chain = nn.Buffer(chain, persistent=False)
        self.residue = nn.Buffer(residue, persistent=False)
        self.mask = nn.Buffer(mask, persistent=False)
        self.counts = len((mask * chain).unique()), len((mask * residue).unique()), N  # at most

    def zero_padding(self, x: Tensor) -> Tensor:
        """Return x with 0 in the padding, after checking that the labels fit it."""
        if x.ndim != 3 or self.residue.shape not in (x.shape[:2], x.shape[1:2]):
            raise ValueError(f"levels {[*self.residue.shape]} do not fit x (B, N, d) {[*x.shape]}")
        return x.where(self.mask.to(x.device)[..., None], 0)

    def decompose(self, x: Tensor) -> Tensor:
        """Return chain means, residue offsets and atom offsets (3, B, N, d), which sum to x."""
        x = self.zero_padding(x)
        chain = compute_group_means(x, self.chain)
        residue = compute_group_means(x, self.residue)
        return torch.stack([chain, residue - chain, x - residue])

    def compute_mean_squares(self, x: Tensor) -> Tensor:
        """Return each level's mean square over an example's atoms, (B, 3). They sum to x's."""
        return (self.decompose(x).square().mean(3).sum(2) / self.mask.sum(-1).to(x.device)).T

    def combine_outputs(self, chain: Tensor, residue: Tensor, atom: Tensor) -> Tensor:
        """Sum `chain`'s chain level, `residue`'s residue level and `atom`'s atom level."""
        residue_shift = compute_group_means(residue - atom, self.residue)
        return atom + residue_shift + compute_group_means(chain - residue, self.chain)


class Multiscale(EDM):
    """EDM on atoms (B, N, d), with noise that is correlated within chains and residues.

    Args:
        net, sigma_data, noise_levels: As for EDM. net may return a tuple of three outputs.
        chain, residue: Labels (N,) for all batches. Or give each call levels=Levels(...).
        weights, level_weights: The chain, residue and atom weights of the noise, and of the loss.
        augment: Center and randomly rotate x, but not conditions, in training and sampling.
        aligned: Center x. Align the target to D's output, and in sampling that output to x.
    """

    saved_attributes = *EDM.saved_attributes, "weights", "level_weights", "augment", "aligned"
    sample = accept_levels(EDM.sample)

    def __init__(
        self,
        net: nn.Module,
        chain: Tensor | Sequence[int] = (),
        residue: Tensor | Sequence[int] = (),
        weights: Sequence[float] = (3, 1, 3),
        level_weights: Sequence[float] = (1, 3, 1),
        sigma_data: float = 0.5,
        augment: bool = False,
        aligned: bool = False,
        **noise_levels: float,
    ) -> None:
        super().__init__(net, sigma_data, **noise_levels)
        for name, w in ("weights", weights), ("level_weights", level_weights):
            if len(w) != 3 or min(w) < 0 or sum(w) == 0:
                raise ValueError(f"{name} must be 3 non-negative numbers, not all 0, got {w}")
        self.levels = Levels(torch.as_tensor(chain), torch.as_tensor(residue))
        self.weights = [float(w) for w in weights]
        self.level_weights = [float(w) for w in level_weights]
        self.augment = augment
        self.aligned = aligned

    @accept_levels
    @accept_generator
    def noise(self, x: Tensor) -> Tensor:
        """Draw eps as the sum of three offsets. A level of weight 0 consumes no random numbers."""
        eps = self.levels.zero_padding(torch.zeros_like(x))
        counts = [count if w > 0 else 0 for count, w in zip(self.levels.counts, self.weights)]
        offsets = self.rng.randn(len(x), sum(counts), x.shape[2]).to(x).split(counts, 1)
        groups = self.levels.chain, self.levels.residue, torch.arange(x.shape[1])
        mask = self.levels.mask.to(x.device)
        for w, z, group in zip(self.weights, offsets, groups):
            if w > 0:
                index = (mask * group.to(x.device))[..., None].expand_as(x)
                eps += math.sqrt(w / sum(self.weights)) * z.gather(1, index)
        return self.levels.zero_padding(centre(eps, mask) if self.augment or self.aligned else eps)

    @accept_levels
    def denoise(self, noisy: Tensor, sigma: Tensor | float, **conditions: Tensor) -> Tensor:
        """As for EDM, with 0 in the padding of the input and of the output."""
        denoised = super().denoise(self.levels.zero_padding(noisy), sigma, **conditions)
        return self.levels.zero_padding(denoised)

    @accept_levels
    @accept_generator
    def loss(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        """As for EDM, with the error weighted by level and averaged over each example's atoms."""
        check_batch(x, {})
        x = self.levels.zero_padding(x)
        if self.augment or self.aligned:
            x = centre(x, self.levels.mask)
        if self.augment:
            x = matmul_fp32(x, draw_rotations(x, self.rng))
        return super().loss(x, *args, **kwargs)

    def get_target(self, x: Tensor, noisy: Tensor, sigma: Tensor, denoised: Tensor) -> Tensor:
        target = kabsch(x, denoised, self.levels.mask) if self.aligned else x
        return self.levels.zero_padding(target)

    def compute_example_costs(self, error: Tensor) -> Tensor:
        w = error.new_tensor(self.level_weights)  # they do not change the optimal denoiser
        return (w * self.levels.compute_mean_squares(error)).sum(1)

    def merge_net_outputs(self, output: Tensor | Sequence[Tensor], x: Tensor) -> Tensor:
        """Combine a tuple of three outputs, so that one of them can move a chain as a whole."""
        validate_output = super().merge_net_outputs
        if isinstance(output, Tensor):
            return validate_output(output, x)
        return self.levels.combine_outputs(*(validate_output(part, x) for part in output))

    def wrap_sampling_denoiser(self, D: Denoiser) -> Denoiser:
        if self.augment:
            D = wrap_random_rotation(D, self.rng, self.levels.mask)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            denoised = D(x, sigma)
            if self.aligned:  # the aligned loss leaves the output's pose undetermined
                denoised = kabsch(denoised, x, self.levels.mask)
            return self.levels.zero_padding(denoised)

        return denoise


# ==== 2. Faster training and sampling =============================================================
# This part extends part 1 with what makes the defaults outperform the textbook recipes. By default,
# points use PCAEDM with a FourierMLP, and the dpmpp sampler.

from itertools import product
from typing import override

import numpy as np

type TensorDict = dict[str, Tensor]


def project_features(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply axis 1 by matrix (N, M): (B, N, ...) -> (B, M, ...)."""
    rows = x.movedim(1, -1).contiguous()  # otherwise torch reads the matrix once per example
    return (rows @ matrix).movedim(-1, 1)


def subsample_rows(x: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced rows."""
    return x[:: math.ceil(len(x) / max_count)]


# ---- seeded random streams -----------------------------------------------------------------------
# Threads that share torch's global generator are not reproducible, so each unit of work has its own
# stream.


class Seeded:
    """A replacement for torch.randn, randn_like and randint, keyed by seed, block and shard."""

    def __init__(self, seed: int, block: int = 0, shard: int = 0) -> None:
        high, low = divmod(seed, 2**32)  # numpy concatenates 32-bit words, so fix each one's index
        self.numpy = np.random.default_rng([low, block, shard, high])

    def randn(self, *shape: int) -> Tensor:
        (stream,) = self.numpy.spawn(1)  # one per call, so a smaller draw is a prefix of a larger
        return torch.from_numpy(stream.standard_normal(shape, dtype=np.float32))

    def randn_like(self, x: Tensor) -> Tensor:
        return self.randn(*x.shape).to(x)

    def randint(self, high: int, shape: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.numpy.integers(high, size=shape))


class BlockSeeded(Seeded):
    """Draws for several blocks of `block_size` examples, equal to their separate draws."""

    def __init__(self, seed: int, blocks: range, block_size: int) -> None:
        self.streams = [Seeded(seed, block) for block in blocks]
        self.block_size = block_size

    @override
    def randn(self, *shape: int) -> Tensor:
        n, *rest = shape
        starts = self.block_size * np.arange(len(self.streams))
        counts = np.clip(n - starts, 0, self.block_size).tolist()
        return torch.cat([rng.randn(count, *rest) for rng, count in zip(self.streams, counts)])


def seeded[M: nn.Module](method: M, rng: Seeded) -> M:
    """Return a shallow copy of the method that shares its parameters and draws from `rng`."""
    return copy_with(method, rng=rng)


# ---- the batch target ----------------------------------------------------------------------------
# At high noise many examples could have produced the same input, so the true one is a high-variance
# target. Their posterior mean has the same optimum, and on circles needs 2.5 times fewer steps. The
# weights assume white noise, and only points are dense enough to benefit.


def compute_batch_posterior_mean(noisy: Tensor, sigma: Tensor, x: Tensor) -> Tensor:
    """Average the examples x, weighted by N(noisy; x, sigma^2) (arXiv:2302.00670)."""
    # -|noisy - x|^2 / 2 is noisy . x - |x|^2 / 2 plus a constant, so the weights are attention.
    query = F.pad(noisy, (0, 1), value=1.0) / sigma**2
    key = torch.cat([x, -x.square().sum(1, keepdim=True) / 2], 1)[None, None]
    mean = F.scaled_dot_product_attention(query[None, None], key, key, scale=1.0)
    return mean[0, 0, :, :-1]


# ---- DDPM with v-prediction ----------------------------------------------------------------------
# An error in eps is multiplied by sigma in the estimate of x. One in v is not (arXiv:2202.00512):
#     v = sqrt(alpha_bar) eps - sqrt(1 - alpha_bar) x


class ExtendedDDPM(DDPM):
    """Part 1's DDPM, with three options that are set as attributes."""

    predicts_v = False
    uses_batch_target = False
    is_centered = False  # for centered molecules, so that there is no translation to learn

    @override
    def predict(self, x: Tensor, t: Tensor, **conditions: Tensor) -> Tensor:
        """Return eps, given x = x_t."""
        output = super().predict(x, t, **conditions)
        if not self.predicts_v:
            return output
        sigma = per_example(self.sigmas.to(x)[t], x)
        return (sigma * x + output) / (1 + sigma**2).sqrt()

    @override
    def get_target(self, x: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        if not self.uses_batch_target:
            return eps
        sigma = per_example(self.sigmas[t], x)
        noisy = x + sigma * eps
        return (noisy - compute_batch_posterior_mean(noisy, sigma, x)) / sigma

    @override
    def noise(self, x: Tensor) -> Tensor:
        eps = super().noise(x)
        return centre(eps) if self.is_centered else eps


# ---- PCA preconditioning -------------------------------------------------------------------------
# Principal components can differ in std by a factor of 1000, so no single sigma_data fits. With one
# per component, the untrained model is already the best Gaussian, and the network's input and
# target have variance 1 in every direction. (Part 3 then caps the largest stds.)


def fit_pca(x: Tensor) -> TensorDict:
    """Return PCAPreconditioner's arguments: the axes V (N, N) of centered x, and the std of each.

        data --to_components--> PCs --V^T--> the network --V--> PCs --from_components--> data

    V^T rotates back, so that each input of the network still corresponds to one column. Here
    to_components is V and from_components is V^T. They differ only for part 4's correlated noise.
    """
    rows = x.double().movedim(1, -1).flatten(0, -2)  # trailing axes share the components
    variance, V = torch.linalg.eigh(rows.T @ rows / len(rows))
    # Few rows determine only the largest components (the last). The rest get their mean variance.
    retained_count = len(rows) // 2 + 1
    variance[:-retained_count] = variance[:-retained_count].mean()
    variance = variance.clamp_min(1e-6 * variance.mean())
    # The remaining axes would reveal examples in a saved model, so QR generates arbitrary ones.
    V = torch.linalg.qr(V.flip(1)[:, :retained_count].float(), mode="complete").Q.flip(1)
    return dict(std=per_example(variance.sqrt(), x[0]), to_components=V, from_components=V.T, V=V)


class PCAPreconditioner(nn.Module):
    """The result of `fit_pca`, as buffers."""

    def __init__(
        self,
        std: Tensor,
        to_components: Tensor,
        from_components: Tensor,
        V: Tensor,
        mean: Tensor | float = 0.0,  # of the data, subtracted before the PCA
    ) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.as_tensor(mean))
        self.std = nn.Buffer(std)
        self.to_components = nn.Buffer(to_components)
        self.from_components = nn.Buffer(from_components)
        self.V = nn.Buffer(V)

    def t_to_sigma(self, t: Tensor) -> Tensor:
        return (4 * t).exp()  # since t = ln(sigma) / 4

    def to_denoised(self, u: Tensor, t: Tensor, f: Tensor) -> Tensor:
        """Return the denoised data for the network's input u and output f. Part 4 uses this."""
        c_skip, c_out, c_in = precondition(per_example(self.t_to_sigma(t), u), self.std)
        skip = c_skip / c_in * project_features(u, self.V)  # u / c_in is the noisy data
        components = skip + c_out * project_features(f, self.V)
        return self.mean + project_features(components, self.from_components)


def compute_neighbor_distance(x: Tensor) -> float:
    """Return the median distance from a point to its nearest neighbor."""
    x = subsample_rows(x, 20_000).unique(dim=0)
    two_nearest = torch.cdist(subsample_rows(x, 256), x).topk(min(2, len(x)), largest=False).values
    return float(two_nearest[:, -1].median())


type SigmaParameters = Sequence[float]  # EDM's sigma_min, sigma_max, P_mean and P_std


def fit_point_sigmas(x: Tensor, pca: TensorDict) -> SigmaParameters:
    """Choose noise levels from the smallest scale of x to the largest. Factors are empirical."""
    data_std = float(x.std())
    # In higher dimensions the neighbor distance overstates the smallest scale.
    spacing = compute_neighbor_distance(x) / max(x.shape[1] - 1, 1)
    min_scale = max(spacing, 0.002 * data_std)
    # sigma_max must exceed the farthest point on any axis, or rare clusters are undersampled.
    max_scale = float(max(2 * pca["std"].max(), (x @ pca["V"]).abs().max()))
    median_sigma = math.sqrt(min_scale * max_scale) / 2
    # 1% of training draws exceed sigma_max. With fewer, more samples are outliers.
    P_std = math.log(max_scale / median_sigma) / 2.3
    return min(min_scale, 0.03 * data_std), max_scale, math.log(median_sigma), P_std


class PCAEDM(EDM):
    """Part 1's EDM in principal components, with one sigma_data for each.

    Points set `uses_batch_target`. Their loss also keeps the paper's single c_out, that of the
    largest component, which trains them better.
    """

    uses_batch_target = False

    def __init__(
        self, net: nn.Module, pca: PCAPreconditioner, sigmas: SigmaParameters, **kwargs: Any
    ) -> None:
        super().__init__(net, sigma_data=float(pca.std.max()), **kwargs)
        self.pca = pca
        self.sigma_min, self.sigma_max, self.P_mean, self.P_std = sigmas

    @override
    def denoise(self, noisy: Tensor, sigma: Tensor | float, **conditions: Tensor) -> Tensor:
        components = project_features(noisy - self.pca.mean, self.pca.to_components)
        edm = copy_with(self, sigma_data=self.pca.std)
        denoised = EDM.denoise(edm, components, sigma, **conditions)
        return self.pca.mean + project_features(denoised, self.pca.from_components)

    @override
    def predict(self, x: Tensor, t: Tensor, **conditions: Tensor) -> Tensor:
        """Rotate the components x to columns for the network, and its output back."""
        output = super().predict(project_features(x, self.pca.V.T), t, **conditions)
        return project_features(output, self.pca.V)

    @override
    def get_target(self, x: Tensor, noisy: Tensor, sigma: Tensor, denoised: Tensor) -> Tensor:
        if self.uses_batch_target:
            return compute_batch_posterior_mean(noisy, sigma, x)
        return super().get_target(x, noisy, sigma, denoised)

    @override
    def scale_error(self, error: Tensor, sigma: Tensor) -> Tensor:
        if self.uses_batch_target:
            return super().scale_error(error, sigma)
        edm = copy_with(self, sigma_data=self.pca.std)
        error = EDM.scale_error(edm, project_features(error, self.pca.to_components), sigma)
        return project_features(error, self.pca.V.T)

    @override
    def scale_initial_noise(self, eps: Tensor, sigma: float) -> Tensor:
        """Add a Gaussian approximation of the data, which allows a much lower sigma_max."""
        noisy_std = (self.pca.std**2 + sigma**2).sqrt()
        components = noisy_std * project_features(eps, self.pca.to_components)
        return self.pca.mean + project_features(components, self.pca.from_components)


# ---- the point network ---------------------------------------------------------------------------
# An MLP learns high frequencies slowly. Fourier features let it fit sharp edges early in training.


class ZeroInitLinear(nn.Linear):
    """An output layer initialized to 0, so that an untrained model is the linear estimate."""

    def reset_parameters(self) -> None:
        for p in self.parameters():
            nn.init.zeros_(p)


def apply_layer_norm(h: Tensor) -> Tensor:
    width = h.shape[-1:]
    # Explicit affine arguments make this twice as fast.
    return F.layer_norm(h, width, h.new_ones(width), h.new_zeros(width))


class ResidualMLP(nn.Module):
    """SiLU layers with residual connections."""

    def __init__(self, in_features: int, out_features: int, width: int, depth: int) -> None:
        super().__init__()
        widths = [in_features] + [width] * depth
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.head = ZeroInitLinear(width, out_features)

    def forward(self, h: Tensor) -> Tensor:
        first, *rest = self.layers
        h = F.silu(first(h))
        for layer in rest:
            h = h + F.silu(layer(h))
        return self.head(apply_layer_norm(h))


Embedding = Sinusoids | nn.Embedding


class FourierMLP(nn.Module):
    """A residual MLP with Fourier features (arXiv:2006.10739) at frequencies omega (d, K)."""

    def __init__(self, omega: Tensor, embed: Embedding, width: int, depth: int) -> None:
        super().__init__()
        d, frequency_count = omega.shape
        self.omega = nn.Buffer(omega)
        self.embed = embed
        self.mlp = ResidualMLP(d + embed.embedding_dim + 2 * frequency_count, d, width, depth)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        phase = x @ self.omega
        return self.mlp(torch.cat([x, self.embed(t), phase.sin(), phase.cos()], 1))


# ---- autoguidance --------------------------------------------------------------------------------
# An undertrained network blurs the distribution, and an earlier checkpoint of it blurs in the same
# way but more. Extrapolating away from that checkpoint sharpens the samples.


def wrap_autoguidance(
    D: Denoiser, D_weak: Denoiser, w: float, sigma_min: float, sigma_max: float
) -> Denoiser:
    """Return D_weak + w (D - D_weak) (arXiv:2406.02507, eq. 3) from sigma_min to sigma_max."""

    def denoise(x: Tensor, sigma: float) -> Tensor:
        if sigma_min <= sigma <= sigma_max:
            return torch.lerp(D_weak(x, sigma), D(x, sigma), w)
        return D(x, sigma)

    return denoise


# ---- a fitted sampler ----------------------------------------------------------------------------
# Every multistep sampler's next state is a linear combination of the initial noise and the
# denoiser's outputs so far. So fit those coefficients to the network, by least squares against an
# accurate reference trajectory. Each step is fitted to the actual outputs of the steps before it,
# so it also corrects their error. Related: S4S (arXiv:2502.17423) also learns a solver from a
# reference, and GITS (arXiv:2405.11326) selects noise levels from a reference trajectory.


def combine_terms(coefficients: Tensor, terms: list[Tensor]) -> Tensor:
    return (torch.stack(terms, -1) * coefficients.to(terms[0])).sum(-1)


def fit_coefficients(
    D: Denoiser, states: list[Tensor], sigmas: list[float], indices: list[int]
) -> tuple[float, list[Tensor], list[float]]:
    """Fit a sampler that calls D at these indices of the reference, and return its error first."""
    terms = states[:1]
    rows = []
    for i in [*indices, -1]:
        A = torch.stack(terms, -1).flatten(0, -2).cpu().double()
        b = states[i].flatten().cpu().double()
        rows.append(torch.linalg.lstsq(A, b, driver="gelsd").solution)  # A is nearly singular
        x = combine_terms(rows[-1], terms)
        if sigmas[i] > 0:
            terms.append(D(x, sigmas[i]))
    return float((x - states[-1]).norm()), rows, [sigmas[i] for i in indices]


def run_fitted_sampler(
    rows: list[Tensor],
    fitted_sigmas: list[float],
    D: Denoiser,
    x: Tensor,
    sigmas: list[float],
    noise: NoiseFn | None = None,
    eta: float = 0,
) -> Trajectory:
    """The sampler that `fit_sampler` returns, with the first two arguments bound."""
    if len(sigmas) - 1 != len(fitted_sigmas) or eta != 0:
        actual = f"{len(sigmas) - 1} and {eta}"
        raise ValueError(f"this sampler needs steps={len(fitted_sigmas)} and eta=0, got {actual}")
    terms = [x]
    x = combine_terms(rows[0], terms)  # so it can start below sigmas[0], at no cost
    for sigma, coefficients in zip(fitted_sigmas, rows[1:]):
        terms.append(D(x, sigma))
        x = combine_terms(coefficients, terms)
        yield x


def fit_sampler(method: Diffusion, shape: Sequence[int], steps: int, **kwargs: object) -> Sampler:
    """Return a deterministic sampler of `steps` denoiser calls, fitted to this method's network.

    Args:
        shape: Of the batch to fit on, (B, ...). It needs thousands of values, and B of 4 or more.
        steps: From 1 to 20. The fit takes 80 + 24 steps calls on that batch.
        kwargs: Conditions, `denoiser`, `levels` and `generator`, as for `method.sample`.
    """
    reference_steps = min(80, getattr(method, "T", 80))
    if not 1 <= steps <= min(20, reference_steps):
        raise ValueError(f"steps must be from 1 to {min(20, reference_steps)}, got {steps}")
    fits = []

    def fit_candidates(D: Denoiser, x: Tensor, sigmas: list[float], *_: object) -> Trajectory:
        """Run as a sampler, to receive the denoiser and the initial noise that `sample` makes."""
        states = [x, *ipndm(D, x, sigmas)]
        # Each candidate spans a part of the reference. A lower power favors low noise.
        for start, stop, power in product((0, 0.1, 0.2, 0.3), (0.7, 0.8, 1), (0.9, 0.7)):
            fractions = start + (stop - start) * (torch.arange(steps) / steps) ** power
            indices = (reference_steps * fractions).long().tolist()
            fits.append(fit_coefficients(D, states, sigmas, indices))
        yield x

    method.sample(shape, reference_steps, fit_candidates, eta=0, **kwargs)
    _, rows, fitted_sigmas = min(fits, key=lambda fit: fit[0])
    return partial(run_fitted_sampler, rows, fitted_sigmas)


# ==== 3. The trainer ==============================================================================
# This part is how `train --data circles` works. Data holds the examples, chooses a Config and fits
# a DataTransform, which normalizes examples and builds the method. A Model holds all of them and
# samples, and `fit` trains it:
#     model = new_model(from_array(toy_points("circles")), {});  fit(model);  model.sample(1000)
# See PointData.get_tuned_config for the defaults of `circles`, and `train_step` for one update. A
# new kind of data subclasses Data and DataTransform, as the section on points does.

import hashlib
import os
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import ClassVar, NamedTuple

from numpy import ndarray
from torch import distributed

# ---- configuration -------------------------------------------------------------------------------

type Kwargs = dict[str, Any]
SAMPLERS: dict[str, Sampler] = dict(
    ancestral=ancestral, ddim=euler, euler=euler, heun=heun, dpmpp=dpmpp, ipndm=ipndm
)


class Option(NamedTuple):
    group: str  # its heading in --help, which also determines where it applies
    default: object
    help: str
    choices: tuple
    max_value: float


def declare_option(
    group: str, default: object, help: str, *choices: object, max_value: float = 1e18
) -> Any:
    """Declare a field of Config that is also an option of `train`."""
    return field(
        default=default, metadata={"option": Option(group, default, help, choices, max_value)}
    )


@dataclass
class Config:
    """All settings. Each kind of data overrides some defaults in its `get_tuned_config`."""

    method: str = declare_option(
        "training", "edm", "the generative model", "ddpm", "edm", "multiscale", "vae"
    )
    preset: str = declare_option(
        "training", "tuned", "textbook is the tutorials' recipe", "tuned", "textbook"
    )
    steps: int = declare_option("training", 1, "optimizer steps")  # the data always sets it
    seed: int = declare_option("training", 0, "random seed", max_value=1e40)
    batch: int = declare_option("training", 512, "batch size", max_value=16_384)
    lr: float = declare_option("training", 0.04, "learning rate", max_value=1)
    optimiser: str = declare_option("training", "muon", "adam uses a constant --lr", "muon", "adam")
    width: int = declare_option("training", 64, "hidden size of the network", max_value=8192)
    depth: int = declare_option("training", 3, "layers or blocks in the network", max_value=64)
    columns: tuple = declare_option(
        "data", (), "table columns to use, by name; otherwise all but labels and indices"
    )
    residues: int = declare_option("data", 32, "residues per window of a chain")
    chains: int = declare_option("data", 1, "windows per example; 2 selects pairs in contact", 1, 2)
    network: str = declare_option(
        "diffusion", "mlp", "plain is a ReLU MLP", "mlp", "plain", "structure"
    )
    guidance: float = declare_option(
        "diffusion", 1.0, "weight of autoguidance; 1 is off", max_value=10
    )
    timesteps: int = declare_option("DDPM", 100, "T, the number of noise levels", max_value=10_000)
    schedule: str = declare_option(
        "DDPM", "cosine", "the beta schedule", "cosine", "linear", "textbook"
    )
    embedding: str = declare_option(
        "DDPM", "sinusoidal", "of the timestep", "sinusoidal", "learned"
    )
    sigma_data: float = declare_option(
        "EDM", 0.0, "std of the data; 0 measures it per principal component"
    )
    scale: bool = declare_option("molecules", True, "normalize to unit variance, the unit of sigma")
    pose: str = declare_option(
        "molecules", "keep", "how to rotate examples", "keep", "random", "principal"
    )
    pair_layers: int = declare_option("structure network", 0, "blocks with atom-pair features")
    repulsion: bool = declare_option(
        "structures", False, "separate overlapping atoms while sampling"
    )
    weights: tuple = declare_option(
        "multiscale", (3, 1, 3), "chain,residue,atom noise variances, or data"
    )
    level_weights: tuple = declare_option(
        "multiscale", (10, 3, 1), "chain,residue,atom loss weights"
    )
    composite: bool = declare_option("multiscale", True, "use a separate network output per level")
    aligned: bool = declare_option(
        "multiscale", False, "align the target to the denoised structure"
    )
    push_pull: float = declare_option("multiscale", 0.0, "weight of the loss on bonds and clashes")
    latent: int = declare_option("VAE", 2, "dimensions of the latent space", max_value=4096)
    # The rest are not options of train.
    use_pca: bool = True  # PCAEDM, or else the paper's EDM
    sigmas: SigmaParameters = ()  # if empty, they are fitted to the data
    use_quantile_map: bool = True  # or else standardize the columns
    correct_chirality: bool = False  # preserve each stereocenter's chirality while sampling
    torsion_forces: bool = False  # add TorsionForces to each block of the structure network
    max_neighbors: float = 32  # the structure network damps sums over more neighbors than this
    guidance_candidates: tuple = ()  # (off, on), compared after training to set `guidance`
    override_names: tuple = field(default=(), compare=False)  # the options that the user set
    shard_size: int = 2048  # the maximum number of examples in one backward pass
    sampler: str = "dpmpp"
    sampler_steps: int = 32
    eta: float = 1.0


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Config) if f.metadata}


def apply_method_defaults(config: Config, method: str) -> Config:
    """Return the config with the method's defaults, which apply to every kind of data."""
    config = replace(config, method=method)
    if method == "ddpm":
        config = replace(config, sampler="ancestral", eta=1.0)
    if method == "vae":
        config.lr = 0.02
    if config.network == "mlp":
        config.steps *= {"ddpm": 2, "vae": 3}.get(method, 1)  # they converge more slowly than EDM
    return config


def estimate_mlp_steps(example_count: int, complexity: float) -> float:
    """Scale the step count with the number of examples and with their `complexity`."""
    return min(
        (320 + 19 * math.sqrt(example_count)) * math.sqrt(complexity), 2 * example_count, 4000
    )


def apply_textbook_defaults(config: Config) -> Config:
    """Return the config with the settings that the tutorials share, including their flaws."""
    config = replace(config, optimiser="adam", lr=1e-3, guidance=1.0, guidance_candidates=())
    if config.method == "ddpm":
        config = replace(config, network="plain", schedule="textbook")
    return config


# ---- option validation ---------------------------------------------------------------------------


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@contextmanager
def wrap_errors(message: str, error_type: type[Exception] = Exception) -> Iterator[None]:
    """Re-raise `error_type` as a ValueError, substituting its text for $error in `message`."""
    try:
        yield
    except error_type as error:
        raise ValueError(message.replace("$error", str(error))) from error


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_option(name: str, value: Any) -> Any:
    """Validate an option, and convert its value to the type that Config stores."""
    require(name in OPTIONS, f"unknown option {name}")
    _, default, _, choices, max_value = OPTIONS[name]
    value_type: type = type(default)
    if value_type is tuple:  # a sequence, or comma-separated text
        items = value.split(",") if isinstance(value, str) else np.ravel(value)
        return tuple(str(item).strip() for item in items)
    if value_type is bool:
        choices = True, False
    if choices:
        require(value in choices, f"{format_flag(name)} must be one of {choices}, got {value!r}")
    else:
        is_number = isinstance(value, Integral if value_type is int else Real)
        require(
            is_number, f"{format_flag(name)} must be of type {value_type.__name__}, got {value!r}"
        )
        is_positive = value > 0 or value == default  # only a default may be 0
        expected = f"positive and at most {max_value:g}"
        require(
            is_positive and value <= max_value,
            f"{format_flag(name)} must be {expected}, got {value}",
        )
    return value_type(value)


def parse_options(options: Kwargs) -> Kwargs:
    return {name: parse_option(name, value) for name, value in options.items()}


def check_parameter_count(count: int) -> None:
    hint = "lower --width or --depth"
    require(count <= 1e8, f"{count:.1e} parameters would not fit in memory: {hint}")


def override_sampler(
    config: Config, sampler: str | None, steps: int | None, eta: float | None
) -> Config:
    """Return the config with `sampler`, `steps` and `eta` replaced where they are not None."""
    if (sampler, steps, eta) == (None, None, None):
        return config
    require(config.method != "vae", "a VAE has no --sampler, --steps or --eta")
    sampler = sampler or config.sampler
    require(sampler in SAMPLERS, f"--sampler must be one of {list(SAMPLERS)}, got {sampler!r}")
    if steps is None:
        steps = config.sampler_steps
    is_valid = isinstance(steps, Integral) and 1 <= steps <= 10_000
    require(is_valid, f"--steps must be from 1 to 10000, got {steps}")
    max_eta = {"ipndm": 0, "heun": 10, "dpmpp": 10}.get(sampler, 1)
    require(
        0 <= (eta or 0) <= max_eta, f"--eta must be from 0 to {max_eta} for {sampler}, got {eta}"
    )
    if eta is None:
        default_etas = {"ancestral": 1.0, config.sampler: config.eta}
        eta = default_etas.get(sampler, 0.0)
    return replace(config, sampler=sampler, sampler_steps=steps, eta=eta)


# ---- the VAE baseline ----------------------------------------------------------------------------


class VAE(nn.Module):
    """Kingma & Welling 2014, arXiv:1312.6114. Encoder and decoder are diagonal Gaussians."""

    rng = torch

    def __init__(self, shape: Sequence[int], latent_dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.shape = shape
        self.latent_dim = latent_dim
        self.encoder = ResidualMLP(math.prod(shape), 2 * latent_dim, width, depth)
        self.decoder = ResidualMLP(latent_dim, 2 * math.prod(shape), width, depth)

    def encode(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.encoder(x.flatten(1)).chunk(2, 1)

    def decode(self, z: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_std = self.decoder(z).view(-1, 2, *self.shape).unbind(1)
        return mean, F.softplus(raw_std - 1) + 1e-3

    def loss(self, x: Tensor) -> Tensor:
        """Return the negative evidence lower bound (eq. 10) per element of x."""
        mu, log_std = self.encode(x)
        mean, std = self.decode(mu + log_std.exp() * self.rng.randn_like(mu))
        negative_log_likelihood = ((x - mean) / std) ** 2 / 2 + std.log()
        kl = (mu**2 + (2 * log_std).exp() - 1) / 2 - log_std
        return (negative_log_likelihood.sum() + kl.sum()) / x.numel()

    def sample(self, n: int, **guidance_kwargs: float) -> Tensor:
        """Decode latents from N(0, I). Each sample has 16 candidates, for guidance to select."""
        candidates = self.rng.randn_like(create_zeros((n, 16, self.latent_dim), self))
        eps = self.rng.randn(n, *self.shape).to(candidates)
        mean, std = self.decode(self.select_latent(candidates, eps, **guidance_kwargs))
        return mean + std * eps

    def select_latent(self, candidates: Tensor, eps: Tensor) -> Tensor:
        return candidates[:, 0]


type Method = Diffusion | VAE

# ---- the interface of each kind of data ----------------------------------------------------------

MAX_FEATURES = 4096  # columns or atoms per example
MAX_OUTPUT_VALUES = 500_000_000  # in one call of `sample`
OPTION_GROUPS = {  # the option groups that apply to each method
    "ddpm": {"diffusion", "DDPM"},
    "edm": {"diffusion", "EDM"},
    "multiscale": {"diffusion", "EDM", "multiscale"},
    "vae": {"VAE"},
}


@dataclass
class Data:
    """Examples in their own units. Each subclass defines `kind` and the methods after it."""

    x: ndarray
    is_validation: ndarray  # (n,), the mask of the validation split
    labels: list  # one per column or atom, or empty

    def __getitem__(self, indices: ndarray | slice) -> ndarray:
        return self.x[indices]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self[:1].shape[1:]

    @cached_property
    def train_indices(self) -> ndarray:
        return np.flatnonzero(~self.is_validation)

    def draw_examples(
        self, max_count: int = 50_000, validation: bool = False, seed: int = 0
    ) -> ndarray:
        """Return up to `max_count` examples of one split, in random order."""
        indices = np.flatnonzero(self.is_validation == validation)
        n = min(max_count, len(indices), 2**23 // math.prod(self.shape))
        return self[np.random.default_rng(seed).choice(indices, n, replace=False)]

    def compute_fingerprint(self) -> str:
        return compute_sha256(self.x)

    def create_config(self, overrides: Kwargs) -> Config:
        """Return this data's default Config, with the user's `overrides` applied."""
        if overrides.get("preset") == "textbook":
            config = self.get_textbook_config(overrides)
        else:
            config = self.get_tuned_config(overrides)
        config = replace(config, **self.resolve_overrides(overrides))
        config.override_names = tuple(overrides)
        if config.method == "ddpm":
            config.sampler_steps = config.timesteps
        self.validate_config(config)
        for name in overrides:
            group = OPTIONS[name].group
            message = f"{format_flag(name)} does not apply to {config.method} on {self.kind}"
            methods = [method for method, groups in OPTION_GROUPS.items() if group in groups]
            if methods:
                message += f": it needs --method {' or '.join(methods)}"
            else:
                message += f" with --network {config.network}: it is an option of {group}"
            require(group in self.get_option_groups(config), message)
        return config

    def resolve_overrides(self, overrides: Kwargs) -> Kwargs:
        """Replace symbolic option values, such as weights="data", by numbers."""
        return overrides

    def get_option_groups(self, config: Config) -> set[str]:
        return {"training", "data", *OPTION_GROUPS[config.method]}

    kind: ClassVar[str]

    def get_tuned_config(self, overrides: Kwargs) -> Config:
        """Return the default Config for this data."""
        raise NotImplementedError

    def get_textbook_config(self, overrides: Kwargs) -> Config:
        """Return the Config of --preset textbook."""
        raise NotImplementedError

    def validate_config(self, config: Config) -> None:
        """Raise ValueError if the method or the network does not support this data."""
        raise NotImplementedError

    def create_transform(self, config: Config) -> DataTransform:
        raise NotImplementedError


def compute_sha256(x: ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(x).data).hexdigest()


def select_validation(group: ndarray) -> ndarray:
    """Mask every tenth group of similar examples, or none if that is under 10 or over half."""
    mask = group % 10 == 5
    if 10 <= mask.sum() <= len(mask) / 2:
        return mask
    return np.zeros_like(mask)


@dataclass(kw_only=True)
class DataTransform:
    """Statistics of the training set, and its normalization. A model file stores no Data."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    labels: list
    length_scale: float  # a typical short distance, which sets the sigma range of autoguidance
    pca: TensorDict = field(default_factory=dict)  # these two are for PCAEDM
    sigmas: SigmaParameters = ()

    def normalize(self, examples: ndarray, rng: Seeded | None = None) -> Tensor:
        """Map examples to the method's input. Training passes `rng`, for augmentation."""
        raise NotImplementedError

    def denormalize(self, x: Tensor, noisy: bool = False) -> ndarray:
        """Map samples, or noisy states, back to the data's units."""
        raise NotImplementedError

    def build_method(self, config: Config) -> Method:
        """Create the untrained method and its network."""
        raise NotImplementedError

    def build_preconditioner(self, config: Config) -> PCAPreconditioner:
        pca = PCAPreconditioner(**self.pca)
        if config.sigma_data:
            pca.std = nn.Buffer(torch.full_like(pca.std, config.sigma_data))
        return pca

    def get_block_size(self, config: Config) -> int:
        """Return the number of samples that share one random stream."""
        return min(2048, 2**19 // math.prod(self.shape))

    def get_blocks_per_call(self, config: Config) -> int:
        return 1

    def wrap_sampling_denoiser(self, D: Denoiser, method: Diffusion, config: Config) -> Denoiser:
        """Apply the sampling-time wrappers that this kind of data needs."""
        return D

    def prepare_guidance(self, model: Model, **guidance_targets: float) -> Kwargs:
        """Convert the user's targets to keywords for `wrap_sampling_denoiser` or the VAE."""
        for name in guidance_targets:
            raise ValueError(f"{format_flag(name)} does not apply to {self.kind}")
        return {}

    def tune_after_training(self, model: Model) -> None:
        """Set any option that depends on the trained model."""

    def to_dict(self) -> Kwargs:
        """Return the fields, as a model file stores them."""
        return asdict(self)


TRANSFORMS: dict[str, type[DataTransform]] = {}  # by the class name that a model file stores


def build_time_embedding(config: Config) -> Embedding:
    if config.method != "ddpm":
        return Sinusoids(16, 0.4, 8)
    if config.embedding == "learned":
        return nn.Embedding(config.timesteps, 8)
    return Sinusoids(64, 1e-4, 1)  # the DDPM paper's frequency range, which suits any T


# ---- the quantile map ----------------------------------------------------------------------------
# Real columns have counts, many zeros and heavy tails, which diffusion models fit poorly. So each
# column is first mapped to smoother scores, by a piecewise linear function through knots.

MAX_KNOTS = 256
# A gap gets six knots between two ranks: three at the lower value, and three at the upper one. The
# middle two share a score, so the map is discontinuous there. The adjacent two localize the jump.
GAP_KNOTS = [0, 0.499998, 0.499999, 0.500001, 0.500002, 1]


def count_decimals(column: ndarray) -> int | None:
    """Return the fewest decimals that represent every value, or None if that is over 8."""
    for decimals in range(9):
        if (column.astype(float).round(decimals).astype(column.dtype) == column).all():
            return decimals
    return None


def fit_quantile_map(column: ndarray, is_discrete: bool = False) -> Tensor:
    """Return knots (3, K): their ranks in the sorted column, their values and their scores.

    A score is a weighted mean of the normal score and the asinh-compressed z-score. The normal
    score closes gaps between clusters, so it dominates only in columns with many ties or high skew.
    """
    x = np.sort(column[~find_isolated_values(column)])  # `normalize` clamps them to the end knots
    n = len(x)
    ranks = get_knot_ranks(n)
    clipped = x.clip(*np.quantile(x, [0.02, 0.98]))  # without outliers
    std = max(clipped.std(), 1e-6 * x.std() + 1e-150)
    skew = np.mean(((clipped - clipped.mean()) / std) ** 3)
    tie_fraction = np.mean(np.diff(np.interp(ranks, range(n), x)) == 0)
    normal_weight = np.clip(2 * tie_fraction + skew**4, 0.3, 1)

    # No sample may fall in a wide gap, or between the values of a discrete column.
    gaps = find_wide_gaps(x)
    if is_discrete:
        gaps = np.flatnonzero(np.diff(x))
        normal_weight = min(normal_weight, 0.7)  # leaves a margin between the values
    ranks = np.sort(np.append(ranks, gaps[:, None] + GAP_KNOTS))
    in_gap = np.isin(ranks // 1, gaps)
    values = np.interp(np.where(in_gap, ranks.round(), ranks), range(n), x)

    normal = torch.special.ndtri(torch.from_numpy(ranks + 0.5) / n).numpy()
    compressed = 2 * np.arcsinh((values - clipped.mean()) / std / 2)
    scores = normal_weight * normal + (1 - normal_weight) * compressed
    k = ranks.searchsorted(gaps + 0.5)  # equal scores on both sides make the map skip the gap
    scores[k] = scores[k - 1] = (scores[k] + scores[k - 1]) / 2
    return torch.from_numpy(np.stack([ranks, values, scores]))


def get_knot_ranks(n: int) -> ndarray:
    """Return ranks from 0 to n - 1, one per four rows, evenly spaced in normal score."""
    edge = float(torch.special.ndtri(torch.tensor(0.5 / n)))
    grid = torch.special.ndtr(torch.linspace(edge, -edge, np.clip(n // 4, 2, MAX_KNOTS)).double())
    return np.interp(grid, grid[[0, -1]], [0, n - 1])


def is_discrete_column(column: ndarray) -> bool:
    return len(np.unique(column)) <= np.clip(len(column) // 4, 2, MAX_KNOTS)


def is_categorical(column: ndarray) -> bool:
    return len(np.unique(column)) <= 8


def find_isolated_values(column: ndarray) -> ndarray:
    """Mask the values at either end of the column where only one or two lie beyond a wide gap.

    As knots they would be stored in the model, and reproduced exactly in samples.
    """
    x = np.sort(column)
    while len(x) >= 5:  # repeat, since the next values may be isolated too
        counts_below = find_wide_gaps(x) + 1
        start = max(counts_below[counts_below <= 2], default=0)
        stop = min(counts_below[counts_below >= len(x) - 2], default=len(x))
        if stop - start == len(x):
            break
        x = x[start:stop]
    return (column < x[0]) | (column > x[-1])


def find_wide_gaps(x: ndarray) -> ndarray:
    """Return the ranks in the sorted column x that are followed by a wide gap."""
    clipped = x.clip(*np.quantile(x, [0.02, 0.98]))
    median_distance = abs(x - np.median(x))  # gaps in a heavy tail grow with this
    threshold = np.unique(clipped).std() + np.minimum(median_distance[:-1], median_distance[1:])
    return np.flatnonzero(np.diff(x) > threshold)


def fit_standard_maps(examples: ndarray) -> Kwargs:
    """Express standardization as a map: for each column, a line between two distant knots."""
    knots = []
    for column in examples.T.astype(float):
        scores = np.array([-1e6, 1e6]) * (np.ptp(column) > 0)
        values = column.mean() + column.std() * scores
        knots.append(torch.from_numpy(np.stack([scores, values, scores])))
    d = len(knots)
    return dict(
        knots=knots, decimals=[None] * d, dependent_knots={}, coefficients=torch.zeros(d, 0)
    )


# ---- linearly dependent columns ------------------------------------------------------------------
# The nonlinear maps would destroy a tight linear relation between columns, such as a total. So
# where other columns predict a column, the method learns only the residual.


def find_linear_dependencies(x: ndarray) -> tuple[list[int], Tensor]:
    """Return the k columns that others predict to 1% of their variance, and coefficients (d, k)."""
    x = x - x.mean(0)
    variance = x.var(0)
    covariance = x.T @ x / len(x)
    L = np.zeros((0, x.shape[1]))  # Cholesky factor: the predictors explain the covariance L^T L
    predictors: list[int] = []
    dependent = []
    for j in variance.argsort().tolist():  # a total varies more than its terms, so they predict it
        unexplained = variance[j] - L[:, j] @ L[:, j]
        if unexplained < 0.01 * variance[j]:
            dependent.append(j)
        elif unexplained > 0 and len(predictors) < len(x) // 10:  # more would overfit
            predictors.append(j)
            L = np.vstack([L, (covariance[j] - L[:, j] @ L) / math.sqrt(unexplained)])
    coefficients = np.zeros((x.shape[1], len(dependent)))
    scale = np.sqrt(variance[predictors])  # otherwise the solver drops columns in small units
    scaled_coefficients, *_ = np.linalg.lstsq(x[:, predictors] / scale, x[:, dependent], rcond=None)
    coefficients[predictors] = scaled_coefficients / scale[:, None]
    return dependent, torch.from_numpy(coefficients)


def compute_residuals(x: ndarray, dependent: list[int], coefficients: Tensor) -> ndarray:
    x = x.astype(float)
    x[:, dependent] -= x @ coefficients.numpy()
    return x


def clamp_to_support(column: ndarray, knots: Tensor) -> ndarray:
    """Move values outside the knots' range, or in one of their gaps, to the nearer boundary."""
    _, values, scores = knots.numpy()
    column = column.clip(values[0], values[-1])
    k = values.searchsorted(column).clip(1)
    low, high = values[k - 1], values[k]
    edge = np.where(column - low < high - column, low, high)
    return np.where(scores[k - 1] == scores[k], edge, column)


# ---- points --------------------------------------------------------------------------------------


@dataclass(kw_only=True)
class PointTransform(DataTransform):
    """For rows of numbers. Each column has a monotonic map from its values to scores."""

    knots: list[Tensor]  # per column, from `fit_quantile_map`
    decimals: list[int | None]
    omega: Tensor  # the network's frequencies
    dependent_knots: dict[int, Tensor]  # by column index; its entry in `knots` maps its residual
    coefficients: Tensor  # (d, dependent columns)

    @override
    def normalize(self, examples: ndarray, rng: Seeded | None = None) -> Tensor:
        """Dequantize ties: equal values take a random rank in their range, or else the middle."""
        columns = compute_residuals(examples, list(self.dependent_knots), self.coefficients).T
        tie_offsets = np.full(columns.shape, 0.5)
        if rng:
            tie_offsets = rng.numpy.random(columns.shape)
        for column, tie_offset, knots in zip(columns, tie_offsets, self.knots):
            ranks, values, scores = knots.numpy()
            order = column.argsort()  # interp is several times faster on sorted values
            x = column[order]
            high = np.interp(x, values, ranks)  # among equal values, interp returns the last
            low = np.interp(-x, -values[::-1], ranks[::-1])  # and so, reversed, the first
            column[order] = np.interp(low + tie_offset[order] * (high - low), ranks, scores)
        return torch.from_numpy(columns.T).float().contiguous()

    @override
    def denormalize(self, x: Tensor, noisy: bool = False) -> ndarray:
        """Invert `normalize`. Samples stay in the data's support, and noisy states extrapolate."""
        rows = np.empty(x.shape)
        for j, (_, values, scores) in enumerate(self.knots):
            score = x[..., j]
            rows[..., j] = np.interp(score, scores, values)
            if noisy:
                excess = score - score.clamp(scores[0], scores[-1])
                rows[..., j] += (excess * values.std() / (scores.std() + 1e-30)).numpy()
            elif j not in self.dependent_knots:
                rows[..., j] = self.round_column(rows, j)
        rows[..., list(self.dependent_knots)] += rows @ self.coefficients.numpy()
        if not noisy:
            for j, knots in self.dependent_knots.items():
                rows[..., j] = clamp_to_support(rows[..., j], knots)
                rows[..., j] = self.round_column(rows, j)
        return rows

    def round_column(self, rows: ndarray, j: int) -> ndarray:
        decimals = self.decimals[j]
        if decimals is None:
            return rows[..., j]
        return rows[..., j].round(decimals) + 0.0  # adding 0.0 converts -0 to 0

    @override
    def build_method(self, config: Config) -> Method:
        if config.method == "vae":
            return VAE(self.shape, config.latent, config.width, config.depth)
        if config.method == "ddpm":
            beta = betas(config.schedule, config.timesteps)
            if config.network == "plain":
                return DDPM(self.build_network(config), beta)
            ddpm = ExtendedDDPM(self.build_network(config), beta)
            ddpm.predicts_v = ddpm.uses_batch_target = True
            return ddpm
        if config.use_pca:  # the default
            edm = PCAEDM(self.build_network(config), self.build_preconditioner(config), self.sigmas)
            edm.uses_batch_target = True
            return edm
        # The textbook preset keeps the paper's noise levels for any sigma_data.
        noise_levels = dict(sigma_min=0.002, sigma_max=80, P_mean=-1.2)
        return EDM(self.build_network(config), config.sigma_data or 1.0, **noise_levels)

    def build_network(self, config: Config) -> nn.Module:
        if config.network == "plain":
            return MLP(len(self.knots), build_time_embedding(config), config.width, config.depth)
        return FourierMLP(self.omega, build_time_embedding(config), config.width, config.depth)

    @override
    def get_blocks_per_call(self, config: Config) -> int:
        """Batch several blocks for a narrow network, or the threads would contend for the GIL."""
        return max(1, 256 // config.width)


TRANSFORMS["PointTransform"] = PointTransform


def report_isolated_values(data: Data, examples: ndarray) -> ndarray:
    """Log the columns that have isolated values, and mask the rows that hold them."""
    is_isolated = np.array([find_isolated_values(column) for column in examples.T])
    names = [name for name, mask in zip(get_column_names(data), is_isolated) if mask.any()]
    if names:
        log_message(f"isolated values train as the nearest other value in: {', '.join(names)}")
    return is_isolated.any(0)


class PointData(Data):
    kind = "points"

    @override
    def get_tuned_config(self, overrides: Kwargs) -> Config:
        """`circles` has 1,800 training rows of 2 columns, so it gets 712 steps and a width of 48.

        The rest is as in Config: depth 3, batch 512, Muon at 0.04, and 32 dpmpp steps at eta 1.
        """
        n = len(self.train_indices)
        (d,) = self.shape
        width = min(24 + 12 * d, 110 + d, 512)
        depth = 3 if d < 6 else 5
        config = Config(width=width, depth=depth, steps=self.estimate_steps())
        if n <= 300:  # a network this small finds the clusters, and cannot memorize rows
            steps = np.clip(5 * (n - 50) * min(d / 3, 1), max(10, n / 3), 330)
            config = Config(width=24, depth=2, steps=math.ceil(steps))
        return apply_method_defaults(config, overrides.get("method", "edm"))

    def estimate_steps(self) -> int:
        """Return a step count that fits the distribution, but is too low to memorize rows."""
        n = len(self.train_indices)
        complexity = min(self.shape[0], 10) / 5
        # Categorical values repeat anyway, so fitting them closely discloses no row.
        categorical_count = sum(map(is_categorical, self.draw_examples(200).T))
        # Beyond 8 columns, the wider network memorizes no later.
        steps_per_row = 1.1 * min(complexity, 1.6)
        max_steps = max(n / 3, steps_per_row * (n - 170), 60 * (categorical_count - 1))
        return round(min(estimate_mlp_steps(n, complexity), max_steps))

    @override
    def get_textbook_config(self, overrides: Kwargs) -> Config:
        config = Config(
            batch=overrides.get("batch", 500), depth=2, embedding="learned", use_quantile_map=False
        )
        config = apply_method_defaults(config, overrides.get("method", "ddpm"))
        config = apply_textbook_defaults(config)
        config.steps = 1000 * math.ceil(len(self.train_indices) / config.batch)  # 1,000 epochs
        if config.method == "edm":
            config = replace(
                config, use_pca=False, network="plain", sampler="heun", sampler_steps=18, eta=0
            )
        return config

    @override
    def validate_config(self, config: Config) -> None:
        require(config.method != "multiscale", "--method multiscale does not apply to points")
        require(config.network != "structure", "--network structure does not apply to points")
        check_parameter_count(config.depth * config.width**2)

    @override
    def create_transform(self, config: Config) -> PointTransform:
        examples = self.draw_examples()
        (d,) = self.shape
        fit_maps = self.fit_quantile_maps if config.use_quantile_map else fit_standard_maps
        transform = PointTransform(
            kind=self.kind,
            shape=self.shape,
            dtype=examples.dtype.name,
            labels=self.labels,
            length_scale=0.4,
            omega=Seeded(config.seed).randn(d, 16) * 4 / d,  # lower in higher dimensions
            **fit_maps(examples),
        )
        if config.method == "edm" and config.use_pca:
            x = transform.normalize(examples, Seeded(config.seed))
            pca = fit_pca(x)
            transform.sigmas = fit_point_sigmas(x, pca)
            # c_in scales every component to std 1, which hides a few large components, and their
            # clusters, among many small ones. So orient the Fourier features along the large ones,
            transform.omega = (pca["V"] * pca["std"]) @ transform.omega
            # and then understate their stds, so that they reach the network amplified. It must
            # learn their true std, so a short run has a high cap: 5 at 100 steps, 1.04 at 1000.
            cap = 1 + (200 / config.steps) ** 2
            transform.pca = pca | {"std": pca["std"].clamp_max(cap)}
        return transform

    def fit_quantile_maps(self, examples: ndarray) -> Kwargs:
        decimals = [count_decimals(column) for column in examples.T]
        x = examples.astype(float)
        is_discrete = map(is_discrete_column, self.x.T)  # over both splits, as a user would count
        knots = list(map(fit_quantile_map, x.T, is_discrete))
        has_isolated_value = report_isolated_values(self, x)
        if has_isolated_value.mean() < 0.5:  # they would distort the regression
            x = x[~has_isolated_value]
        dependent, coefficients = find_linear_dependencies(x)
        dependent_knots = {j: knots[j] for j in dependent}
        x = compute_residuals(x, dependent, coefficients)
        for j in dependent:
            knots[j] = fit_quantile_map(x[:, j])
        return dict(
            knots=knots,
            decimals=decimals,
            dependent_knots=dependent_knots,
            coefficients=coefficients,
        )


def get_column_names(table: Data | DataTransform) -> list[str]:
    return list(table.labels) or [f"column {j + 1}" for j in range(table.shape[0])]


def to_float_array(x: ndarray) -> ndarray:
    """Validate x, and copy it in float32 or float64, since the source may change."""
    require(not np.ma.is_masked(x), "the array has masked values: drop those rows or fill them")
    x = np.atleast_1d(np.asarray(x))
    require(x.dtype.kind in "biuf", f"the data must be real numbers, not {x.dtype}")
    require(x.size, f"the data is empty: its shape is {x.shape}")
    finite = np.isfinite(x).reshape(len(x), -1).all(1)
    require(finite.all(), f"the data has NaN or infinity, first at index {finite.argmin()}")
    x = x.astype(x.dtype if x.dtype == np.float32 else np.float64)
    require(abs(x).max() < 3e38, "the data has values too large for float32: rescale it")
    return x


def from_array(x: ndarray, names: Sequence[str] = ()) -> PointData:
    """Create a data set from rows (n, d), with a random tenth for validation."""
    shape = np.shape(x)
    require(len(shape) == 2, f"the data has shape {shape}: points must be (n, d)")
    require(shape[1] <= MAX_FEATURES, f"{shape[1]} columns: the limit is {MAX_FEATURES}")
    is_validation = select_validation(np.random.default_rng(0).permutation(shape[0]))
    return PointData(to_float_array(x), is_validation, list(names))


def toy_points(name: str, n: int = 2000) -> ndarray:
    """Generate n points of "circles", "moons" or "spiral", computed in the complex plane."""
    rng = np.random.default_rng(0)
    u = rng.random(n)
    odd = np.arange(n) % 2
    half_circle = np.exp(1j * np.pi * u)
    z = {
        "circles": np.where(odd, 0.8, 1) * half_circle**2,
        "moons": np.where(odd, half_circle, 1 + 0.5j - half_circle),
        "spiral": (0.2 + 1.5 * u**0.5) * np.exp(4j * np.pi * u**0.5),
    }[name]
    return np.c_[z.real, z.imag] + rng.normal(0, 0.05, (n, 2))


# ---- processes, threads and devices --------------------------------------------------------------

TORCH_LOCK = threading.Lock()  # guards changes to torch's global state
SAVED_THREAD_COUNTS: list[int] = []  # torch's thread count, once per open thread pool


def get_rank_and_world_size() -> tuple[int, int]:
    """Return (0, 1) unless the process was started by torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def log_message(text: str, end: str = "\n") -> None:
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        print(text, end=end, file=sys.stderr)


def format_items(noun: str, items: Sequence | ndarray) -> str:
    """Format as "lines 1, 2, 7", with at most ten items."""
    if len(items) == 1:
        return f"{noun} {items[0]}"
    text = f"{noun}s {', '.join(map(str, items[:10]))}"
    if len(items) > 10:
        text += f" and {len(items) - 10} more"
    return text


def create_interval_timer(seconds: float) -> Callable[[], bool]:
    """Return a function that returns True at most once per `seconds`."""
    last_time = time.monotonic()

    def is_due() -> bool:
        nonlocal last_time
        if time.monotonic() < last_time + seconds:
            return False
        last_time = time.monotonic()
        return True

    return is_due


@contextmanager
def reset_torch_modes(gradients: bool = False) -> Iterator[None]:
    """Set the gradient mode and disable autocast, regardless of the calling thread's modes."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def raise_mmap_threshold() -> None:
    """Free a large block, so that glibc reuses memory up to its size. It saves 25% of the time."""
    np.empty(4_000_000)


@contextmanager
def open_thread_pool(max_workers: int) -> Iterator[Callable]:
    """Yield a `map` with one core per thread. Torch's own threads stall if one core is busy."""
    raise_mmap_threshold()
    with TORCH_LOCK:
        thread_count, *_ = SAVED_THREAD_COUNTS or [torch.get_num_threads()]
        SAVED_THREAD_COUNTS.append(thread_count)
        torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(min(thread_count, max_workers)) as pool:
            yield pool.map if max_workers > 1 else map
    finally:
        with TORCH_LOCK:
            torch.set_num_threads(SAVED_THREAD_COUNTS.pop())


def open_training_pool(config: Config, max_workers: int) -> AbstractContextManager[Callable]:
    """Only wide layers benefit from torch's threads, whose count changes the result's bits."""
    return nullcontext(map) if config.width > 256 else open_thread_pool(max_workers)


@contextmanager
def use_device(model: Model, device: str) -> Iterator[None]:
    """Move the method and its guide to `device`, and back to the CPU on exit."""
    with wrap_errors(f"the device {device!r} is not available"):
        torch.zeros(1, device=device).item()
    modules = nn.ModuleList(filter(None, [model.method, model.guide])).to(device)
    try:
        yield
    finally:
        modules.cpu()


# ---- the model -----------------------------------------------------------------------------------

type Metrics = dict[str, float]
FilePath = str | Path


@dataclass
class TrainingProgress:
    """The state of a training run: all that resuming needs besides the parameters."""

    step: int = 0
    seconds: float = 0.0
    mean_losses: Metrics = field(default_factory=dict)  # moving averages over about 50 steps
    history: list[Metrics] = field(default_factory=list)
    moments: dict[str, list[Tensor]] = field(default_factory=dict)  # the optimizer's, by parameter

    def record(self, losses: TensorDict, steps: int, seconds: float) -> None:
        """Record one of `steps` steps. The history keeps about 100 of the moving averages."""
        self.step += 1
        self.seconds += seconds
        for name, loss in losses.items():
            old = self.mean_losses.get(name, 0.0)
            self.mean_losses[name] = old + (loss.item() - old) / min(self.step, 50)
        if (self.step - 1) % math.ceil(steps / 100) == 0:
            self.history.append({"step": self.step, **self.mean_losses})

    def describe(self, steps: int) -> str:
        losses = "  ".join(f"{name} {loss:.3f}" for name, loss in self.mean_losses.items())
        remaining_seconds = self.seconds * (steps / self.step - 1)
        return f"step {self.step}/{steps}  {losses}  {remaining_seconds:.0f} s left   "


@dataclass(repr=False)
class Model:
    """A `method`, built by its transform, with the state that training and sampling need."""

    config: Config
    transform: DataTransform
    fingerprint: str  # of the data
    source: str = ""  # of the data: a built-in name, an absolute path, or empty for an array
    data: Data | None = None  # not stored in a model file
    path: str = ""  # the file that the model was loaded from
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    guide: Diffusion | None = None  # an early checkpoint of the method, for autoguidance

    def __post_init__(self) -> None:
        with TORCH_LOCK, torch.random.fork_rng(devices=[]):  # layers use torch's generator
            torch.default_generator.manual_seed(self.config.seed % 2**32)
            self.method = self.transform.build_method(self.config).float()
        if isinstance(self.method, Diffusion):  # replace the paper's defaults
            self.method.sampler = SAMPLERS[self.config.sampler]
            self.method.steps = self.config.sampler_steps

    def __str__(self) -> str:
        return f"{self.config.method} on {Path(self.source).name or 'an array'}"

    @property
    def block_size(self) -> int:
        return self.transform.get_block_size(self.config)

    def build_denoiser(
        self, method: Diffusion, config: Config, **guidance_kwargs: float
    ) -> Denoiser:
        """Return the method's denoiser with all of this model's wrappers applied."""
        D: Denoiser = method.denoise
        if self.guide and config.guidance != 1:
            length_scale = self.transform.length_scale
            D = wrap_autoguidance(
                D, self.guide.denoise, config.guidance, length_scale / 8, 2 * length_scale
            )
        return self.transform.wrap_sampling_denoiser(D, method, config, **guidance_kwargs)

    @torch.no_grad()
    def sample_trajectory(
        self, n: int, rng: Seeded, config: Config, **guidance_kwargs: float
    ) -> Iterator[tuple[float, Tensor]]:
        """Yield each sigma of the reverse process, and the normalized state at it."""
        method = seeded(self.method, rng)
        if isinstance(method, VAE):  # it samples in a single step
            yield 0.0, method.sample(n, **guidance_kwargs)
            return
        D = self.build_denoiser(method, config, **guidance_kwargs)
        shape = n, *self.transform.shape
        states = method.sample_trajectory(
            shape, config.sampler_steps, SAMPLERS[config.sampler], config.eta, D
        )
        yield from zip(method.get_sigmas(config.sampler_steps), states)

    def sample_block(
        self, n: int, rng: Seeded, config: Config, **guidance_kwargs: float
    ) -> ndarray:
        """Return the trajectory's final state, in the data's units."""
        trajectory = self.sample_trajectory(n, rng, config, **guidance_kwargs)
        x = last(state for _, state in trajectory).cpu()
        require(x.isfinite().all(), "the samples are not finite: train for longer")
        return self.transform.denormalize(x)

    @reset_torch_modes()
    def sample(
        self,
        n: int,
        seed: int = 0,
        *,
        sampler: str | None = None,
        steps: int | None = None,
        eta: float | None = None,
        device: str = "cpu",
        **guidance_targets: float | None,
    ) -> ndarray:
        """Generate samples in the data's units.

        Args:
            n: The number of samples.
            seed: The same seed gives the same samples, so vary it to get new ones.
            sampler, steps, eta: A name in SAMPLERS and its settings. They default to the model's.
            device: The torch device to sample on.
            guidance_targets: For molecules, `rg` is a radius of gyration to guide towards.

        Returns:
            An array (n, ...) with the data's shape and dtype.
        """
        max_count = MAX_OUTPUT_VALUES // math.prod(self.transform.shape)
        is_valid = isinstance(n, Integral) and 1 <= n <= max_count
        require(is_valid, f"-n must be an int from 1 to the limit of {max_count}, got {n!r}")
        seed = parse_option("seed", seed)
        config = override_sampler(self.config, sampler, steps, eta)
        targets = {name: value for name, value in guidance_targets.items() if value is not None}
        guidance_kwargs = self.transform.prepare_guidance(self, **targets)
        x = np.empty((n, *self.transform.shape), self.transform.dtype)

        blocks_per_call = self.transform.get_blocks_per_call(config)
        thread_count = 8
        if str(device) != "cpu":  # an accelerator needs large batches
            blocks_per_call = 16
            thread_count = 1
        chunk_size = blocks_per_call * self.block_size

        def sample_chunk(start: int) -> int:
            chunk = x[start : start + chunk_size]
            first = start // self.block_size
            rng = BlockSeeded(seed, range(first, first + blocks_per_call), self.block_size)
            chunk[:] = self.sample_block(len(chunk), rng, config, **guidance_kwargs)
            return start + len(chunk)

        is_due = create_interval_timer(5)
        for module in filter(None, [self.method, self.guide]):
            module.eval()  # before the threads start, since each restores the mode that it found
        with use_device(self, device), open_thread_pool(thread_count) as parallel_map:
            for sample_count in parallel_map(sample_chunk, range(0, n, chunk_size)):
                if is_due():
                    log_message(f"sampled {sample_count}/{n}")
        return x

    @reset_torch_modes()
    def trajectory(self, n: int, seed: int = 0) -> ndarray:
        """Return the states (steps + 1, n, ...) from noise to samples, in the data's units."""
        max_count = self.block_size
        require(1 <= n <= max_count, f"n must be from 1 to the limit of {max_count}, got {n}")
        states = self.sample_trajectory(n, Seeded(seed), self.config)
        return np.stack([self.transform.denormalize(x, noisy=sigma > 0) for sigma, x in states])

    def save(self, path: FilePath) -> None:
        """Write the model to `path`, replacing any file except its data. This requires part 5."""
        save_model_safely(self, path)


def new_model(data: Data, options: Kwargs) -> Model:
    """Create an untrained model for `data`. `options` are the keywords of `train`."""
    config = data.create_config(parse_options(options))
    examples = data.draw_examples(1000)
    require((examples != examples[0]).any(), "training needs at least two different examples")
    with open_training_pool(config, 1):
        return Model(config, data.create_transform(config), data.compute_fingerprint(), data=data)


# ---- the optimizer -------------------------------------------------------------------------------


def get_parameters(method: nn.Module) -> TensorDict:
    return {name: p.detach() for name, p in method.named_parameters()}


def orthogonalize(G: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1, by Newton-Schulz steps (Jordan 2024)."""
    _, rows, columns = G.shape
    if rows > columns:
        return orthogonalize(G.mT).mT * math.sqrt(rows / columns)
    G = G / (G.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        A = G @ G.mT
        B = A.baddbmm(A, A, beta=-4.775, alpha=2.0315)  # -4.775 A + 2.0315 A A
        G = G.baddbmm(B, G, beta=3.4445)  # 3.4445 G + B G
    return G


class MuonAdam:
    """Muon for hidden matrices, and Adam for the rest. Importing torch.optim takes 2 s."""

    def __init__(self, model: Model) -> None:
        self.config = model.config
        self.parameters = get_parameters(model.method)
        self.moments = model.progress.moments
        self.muon_groups = defaultdict(list)  # parameter names, by shape
        self.adam_names = []
        layers = model.method.named_modules()  # the type test excludes ZeroInitLinear outputs
        hidden = {f"{name}.weight" for name, layer in layers if type(layer) is nn.Linear}
        for name, p in self.parameters.items():
            moments = self.moments.get(name, [torch.zeros_like(p), torch.zeros_like(p)])
            self.moments[name] = [moment.to(p) for moment in moments]
            if self.config.optimiser == "muon" and name in hidden:
                self.muon_groups[p.shape].append(name)
            else:
                self.adam_names.append(name)

    def step(self, gradient: Tensor, t: int) -> None:
        """Apply step t, counted from 1, given the gradient of all parameters as one vector."""
        config = self.config
        if config.optimiser == "adam":
            self.update_adam(self.unflatten_gradient(gradient), t, config.lr, beta_2=0.999)
            return
        warmup = t / 20
        decay = (1 - (t - 1) / config.steps) / 0.8  # to 0, over the last 80% of the steps
        lr = config.lr * min(warmup, 1, decay)
        g = self.unflatten_gradient(gradient / gradient.norm().clamp_min(1))
        self.update_muon(g, lr)
        self.update_adam(g, t, 0.4 * lr, beta_2=0.99)

    def unflatten_gradient(self, gradient: Tensor) -> TensorDict:
        parts = gradient.split([p.numel() for p in self.parameters.values()])
        return {name: part.view_as(p) for (name, p), part in zip(self.parameters.items(), parts)}

    def update_muon(self, g: TensorDict, lr: float) -> None:
        """Apply orthogonalized Nesterov momentum, batched over matrices of equal shape."""
        for names in self.muon_groups.values():
            directions = []
            for name in names:
                m, _ = self.moments[name]
                m.lerp_(g[name], 0.05)
                directions.append(g[name].lerp(m, 0.95))
            for name, direction in zip(names, orthogonalize(torch.stack(directions))):
                self.parameters[name].sub_(direction, alpha=lr)

    def update_adam(self, g: TensorDict, t: int, lr: float, beta_2: float) -> None:
        """Apply Adam (arXiv:1412.6980), in the faster form at the end of its section 2."""
        correction = math.sqrt(1 - beta_2**t)
        step_size = lr * correction / (1 - 0.9**t)
        for name in self.adam_names:
            m, v = self.moments[name]
            m.lerp_(g[name], 0.1)
            v.lerp_(g[name].square(), 1 - beta_2)
            self.parameters[name].addcdiv_(m, v.sqrt() + 1e-8 * correction, value=-step_size)


# ---- training ------------------------------------------------------------------------------------
# Each batch is split into fixed shards, which threads and processes share. A shard's random stream
# is keyed by its index and the step, so results are bitwise independent of load and of resuming.
# The default batch of points is one shard, so for `circles`, `parallel_map` is the built-in `map`.


def compute_losses(method: Method, x: Tensor) -> TensorDict:
    """Return the loss, and any further terms that the method logs."""
    compute = getattr(method, "compute_losses", lambda x: {"loss": method.loss(x)})
    return compute(x)


def compute_shard_gradient(model: Model, shard_count: int, shard: int) -> tuple[TensorDict, Tensor]:
    """Return the losses of one shard of this step's batch, and its flattened gradient term."""
    config = model.config
    data = model.data
    assert data
    parameters = list(model.method.parameters())
    rng = Seeded(config.seed, model.progress.step, 1 + shard)
    rows = rng.numpy.choice(data.train_indices, math.ceil(config.batch / shard_count))
    x = model.transform.normalize(data[rows], rng).to(parameters[0].device)
    losses = compute_losses(seeded(model.method, rng), x)
    require(losses["loss"] < 1e6, f"the loss diverged at step {model.progress.step}: lower --lr")
    gradients = torch.autograd.grad(losses["loss"], parameters)
    return losses, torch.cat([g.flatten() for g in gradients]) / shard_count


def update_guide(model: Model) -> None:
    """Average the parameters into the guide, since guidance amplifies one step's noise."""
    assert isinstance(model.method, Diffusion)
    model.guide = model.guide or copy.deepcopy(model.method).cpu()
    for mean, latest in zip(model.guide.parameters(), model.method.parameters()):
        mean.data.lerp_(latest.data.to(mean), min(1, 4 / model.progress.step))


def train_step(model: Model, optimizer: MuonAdam, shard_count: int, parallel_map: Callable) -> None:
    """Draw a batch, compute its gradient, and update the parameters."""
    config = model.config
    start = time.perf_counter()
    rank, world_size = get_rank_and_world_size()
    shards = range(rank, shard_count, world_size)
    shard_results = parallel_map(partial(compute_shard_gradient, model, shard_count), shards)
    losses, gradient = next(shard_results)  # only the first shard's losses are logged
    for _, shard_gradient in shard_results:
        gradient += shard_gradient
    if world_size > 1:
        distributed.all_reduce(gradient)
    optimizer.step(gradient, model.progress.step + 1)
    model.progress.record(losses, config.steps, time.perf_counter() - start)
    needs_guide = config.guidance != 1 or config.guidance_candidates
    divisor = 10 if config.guidance_candidates else 40  # a later checkpoint gives weaker guidance
    if needs_guide and model.progress.step <= math.ceil(config.steps / divisor):
        update_guide(model)


@reset_torch_modes(gradients=True)
def fit(model: Model, should_stop: Callable[[], bool] = lambda: False) -> None:
    """Train until config.steps. `should_stop` runs after each step; part 5 also saves in it."""
    config = model.config
    optimizer = MuonAdam(model)
    model.method.train()
    _, world_size = get_rank_and_world_size()
    shards_per_rank = 1  # an accelerator does not split its part of the batch
    if create_zeros((), model.method).is_cpu:
        shards_per_rank = math.ceil(config.batch / config.shard_size / world_size)
    log_interval, line_end = (0.2, "\r") if sys.stderr.isatty() else (5, "\n")
    is_log_due = create_interval_timer(log_interval)
    with open_training_pool(config, shards_per_rank) as parallel_map:
        while model.progress.step < config.steps:
            train_step(model, optimizer, world_size * shards_per_rank, parallel_map)
            if is_log_due():
                log_message(model.progress.describe(config.steps), line_end)
            if should_stop():
                break
    log_message(model.progress.describe(config.steps))
    if model.progress.step == config.steps:
        model.transform.tune_after_training(model)


# ==== 4. Molecules ================================================================================
# Points do not need this part. A batch is (B, N, d): N centered atoms in d = 2 or 3 dimensions,
# grouped in R residues and C chains. A bead is a one-atom residue. The losses, networks and
# denoiser wrappers come first, then the transforms and data classes that connect them to part 3.

# ---- geometry ------------------------------------------------------------------------------------


def gather_atoms(x: Tensor, index: Tensor) -> Tensor:
    """Return x[:, index], faster than indexing."""
    return x.index_select(1, index.flatten()).unflatten(1, index.shape)


def compute_norm(v: Tensor) -> Tensor:
    return (v.square().sum(-1) + 1e-12).sqrt()  # its gradient is finite at 0


def compute_rg(x: Tensor) -> Tensor:
    """Return each molecule's radius of gyration: its atoms' RMS distance from the centroid."""
    return compute_norm(centre(x).flatten(-2)) / math.sqrt(x.shape[-2])


def compute_distances(x: Tensor) -> Tensor:
    return torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")  # exact, unlike mm


def compute_rms_distances(x: Tensor) -> Tensor:
    """Return the RMS distance (N, N) between each pair of atoms, over the batch."""
    atoms = x.transpose(0, 1).flatten(1).double()
    return (torch.cdist(atoms, atoms) / math.sqrt(len(x))).to(x)


def sum_pair_forces(gain: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the force on each atom x_i from all atoms y_j: sum_j gain_ij (x_i - y_j)."""
    return gain.sum(-1, keepdim=True) * x - gain @ y


def build_frames(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return right-handed axes, as columns, that are equivariant to rotations of a, b and c."""
    tangent = F.normalize(c - a, dim=-1)
    normal = F.normalize(tangent.cross(b - a, dim=-1), dim=-1)
    return torch.stack([tangent, normal, tangent.cross(normal, dim=-1)], -1)


def compute_torsions(atoms: Tensor) -> Tensor:
    """For atoms a, b, c, d (..., 4, 3), return the dihedral angle about b-c, in radians."""
    a, b, c, d = atoms.unbind(-2)
    local = (d - c)[..., None, :] @ build_frames(b, a, c)  # along the bond, normal, in the plane
    return torch.atan2(local[..., 0, 1], -local[..., 0, 2])


def compute_principal_axes(x: Tensor) -> Tensor:
    """Return the rotation that aligns centre(x) with the coordinate axes, longest axis first."""
    x = centre(x)
    axes = torch.linalg.eigh(x.mT @ x).eigenvectors.flip(-1)
    # An eigenvector's sign is arbitrary: make the skewness positive. The ramp breaks ties.
    ramp = torch.linspace(1, 1.01, x.shape[-2]).to(x)
    skew = ramp[None] @ (x @ axes) ** 3
    axes = axes.where(skew >= 0, -axes)
    axes[..., -1] *= axes.det().sign()[..., None]  # make reflections rotations
    return axes


# ---- topology and centered noise -----------------------------------------------------------------

LEVELS = "chain", "residue", "atom"


class Topology(Levels):
    """Levels whose atoms are ordered by residue, with the bonded pairs (E, 2)."""

    def __init__(self, chain: Tensor, residue: Tensor, bonds: Tensor) -> None:
        super().__init__(chain, residue)
        self.bonds = nn.Buffer(bonds)
        self.edge_index = torch.cat([bonds, bonds.flip(1)]).T  # (2, 2 E), both directions
        self.atom_counts = self.residue.bincount()  # (R,), per residue
        self.first_atom = self.atom_counts.cumsum(0) - self.atom_counts
        # (R,), each residue's second atom (CA), or its only one
        self.trace_index = nn.Buffer(self.first_atom + (self.atom_counts > 1))
        self.trace_chain = self.chain[self.trace_index]  # (R,), each residue's chain

    def get_hop_mask(self, hops: int) -> Tensor:
        """Return the mask (N, N) of the atom pairs that are at most `hops` bonds apart."""
        reachable = torch.eye(len(self.residue))
        i, j = self.edge_index
        for _ in range(hops):
            reachable = reachable.index_add(0, i, reachable[j])
        return reachable > 0

    def find_torsions(self) -> Tensor:
        """Return indices (T, 4): each non-terminal bond b-c, with a neighbor of each end."""
        neighbors = defaultdict(set)
        for i, j in self.edge_index.T.tolist():
            neighbors[i].add(j)
        torsion_indices = []
        for b, c in self.bonds.tolist():
            b_neighbors = neighbors[b] - {c}
            c_neighbors = neighbors[c] - {b}
            if b_neighbors and c_neighbors:
                torsion_indices.append([min(b_neighbors), b, c, min(c_neighbors)])
        return torch.tensor(torsion_indices).long().view(-1, 4)


def compute_noise_covariance(levels: Levels, noise_weights: Sequence[float]) -> Tensor:
    """Return w_chain [same chain] + w_residue [same residue] + w_atom I (N, N), centered."""
    groups = torch.stack([levels.chain, levels.residue, torch.arange(len(levels.chain))], 1)
    same_group = (groups[:, None] == groups).double()
    covariance = same_group @ same_group.new_tensor(noise_weights) / sum(noise_weights)
    return centre(centre(covariance).T)


def fit_whitened_pca(x: Tensor, covariance: Tensor) -> TensorDict:
    """Fit the PCA of x in coordinates that whiten noise of this covariance."""
    eigenvalues, basis = torch.linalg.eigh(covariance)
    is_nonzero = eigenvalues > 1e-9  # centered noise has no translation component
    noise_std = eigenvalues[is_nonzero].sqrt().float()
    basis = basis[:, is_nonzero].float()
    pca = fit_pca(project_features(x, basis / noise_std))
    U = pca["V"]
    return dict(
        pca,
        to_components=basis / noise_std @ U,
        from_components=(basis * noise_std @ U).T,
        V=basis @ U,
    )


def compute_level_variances(levels: Levels, noise_weights: Sequence[float]) -> Tensor:
    """Return the noise variance per level: tr(P covariance) / N for its projection P."""
    projected = levels.decompose(compute_noise_covariance(levels, noise_weights).float()[None])
    return projected.diagonal(dim1=2, dim2=3).mean((1, 2))


def fit_noise_weights(x: Tensor, levels: Topology) -> list[float]:
    """Return non-negative noise weights whose variance per level is proportional to that of x."""
    A = torch.stack([compute_level_variances(levels, w) for w in np.eye(3).tolist()], 1)
    fractions = levels.compute_mean_squares(x).mean(0) / x.square().mean()
    w = (A.pinverse(1e-5) @ fractions).clamp_min(x.new_tensor([0, 0, 1e-3]))
    return (w / w.sum()).tolist()


# ---- multiscale EDM with PCA preconditioning -----------------------------------------------------


def compute_push_pull_loss(
    weight: float, bonded: Tensor, contact_distance: float, denoised: Tensor, x: Tensor
) -> Tensor:
    """Penalize bonded pairs' distance errors, and others' overlap up to the true distance: (B,)."""
    d = compute_distances(denoised)
    d_true = compute_distances(x)
    overlap = (d_true.clamp_max(contact_distance) - d).relu()
    error = torch.where(bonded.to(d.device), d - d_true, overlap)
    return weight * error.square().sum((1, 2)) / int(bonded.sum())


class PCAMultiscale(PCAEDM, Multiscale):
    """PCAEDM with the noise, the level weights and the aligned loss of part 1's Multiscale."""

    push_pull: Callable[[Tensor, Tensor], Tensor] | None = None  # (denoised, x) -> (B,)

    @override
    def noise(self, x: Tensor) -> Tensor:
        return centre(super().noise(x))  # the components exclude translation

    @override
    def wrap_sampling_denoiser(self, D: Denoiser) -> Denoiser:
        return D  # MoleculeTransform orders part 1's wrappers among its own

    def compute_losses(self, x: Tensor) -> TensorDict:
        """Run `loss`, and from its denoised structure add push-pull and log each level's error."""
        calls = []

        def record_target(x: Tensor, noisy: Tensor, sigma: Tensor, denoised: Tensor) -> Tensor:
            target = self.get_target(x, noisy, sigma, denoised)
            calls.append((denoised, target, sigma))
            return target

        loss = copy_with(self, get_target=record_target).loss(x)
        denoised, target, sigma = calls.pop()
        if self.push_pull:
            loss = loss + (self.push_pull(denoised, target) / sigma.flatten() ** 2).mean()
        error = self.scale_error((denoised - target).detach(), sigma)
        return {"loss": loss} | dict(zip(LEVELS, self.levels.compute_mean_squares(error).mean(0)))


# ---- springs and the bead network ----------------------------------------------------------------
# At low noise, denoising mostly restores bond lengths. A network that is given those forces at unit
# scale only has to predict their gains.


class VelocityPreconditioner:
    """PCAPreconditioner's counterpart for a DDPM whose network predicts v."""

    def __init__(self, beta: Tensor) -> None:
        self.sigmas = (1 / (1 - beta).cumprod(0) - 1).sqrt().float()

    def t_to_sigma(self, t: Tensor) -> Tensor:
        return self.sigmas.to(t.device)[t]

    def to_denoised(self, x_t: Tensor, t: Tensor, v: Tensor) -> Tensor:
        sigma = per_example(self.t_to_sigma(t), x_t)
        return (x_t - sigma * v) / (1 + sigma**2).sqrt()


def fit_springs(x: Tensor) -> TensorDict:
    """Connect each atom to its 6 nearest neighbors, with each distance's mean and variance."""
    x = subsample_rows(x, 2000)
    neighbor_index = compute_rms_distances(x).fill_diagonal_(-1).argsort(stable=True)[:, 1:7]
    d = compute_norm(x[:, :, None] - gather_atoms(x, neighbor_index))[..., None]
    return dict(
        neighbor_index=neighbor_index, rest_length=d.mean(0), variance=d.var(0, correction=0)
    )


class SpringForces(nn.Module):
    """The strains and forces of the fitted springs, evaluated on the denoised molecule.

    The network's input u is scaled per principal component, which distorts distances. So networks
    call the preconditioner's to_denoised(u, t, f), the molecule that corresponds to an output f.
    """

    def __init__(
        self,
        preconditioner: PCAPreconditioner | VelocityPreconditioner,
        neighbor_index: Tensor,
        rest_length: Tensor,
        variance: Tensor,
    ) -> None:
        super().__init__()
        self.preconditioner = preconditioner
        self.neighbor_index = nn.Buffer(neighbor_index)
        self.rest_length = nn.Buffer(rest_length)
        self.variance = nn.Buffer(variance)

    def compute_strains(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return each spring's strain (B, N, k), and its force at a gain of 1 (N, k, d, B)."""
        atoms = x.movedim(0, -1).contiguous()  # sums are several times faster with the batch last
        neighbors = atoms.index_select(0, self.neighbor_index.flatten())
        v = atoms[:, None] - neighbors.unflatten(0, self.neighbor_index.shape)
        d = (v.square().sum(2) + 1e-12).sqrt()
        sigma = self.preconditioner.t_to_sigma(t)
        strain = (self.rest_length - d) / (self.variance + sigma**2).sqrt()
        strain = strain / (1 + strain.abs()).sqrt()  # compresses outliers
        return strain.movedim(-1, 0), (strain / d)[:, :, None] * v

    def sum_forces(self, gain: Tensor, unit_forces: Tensor) -> Tensor:
        """Return the total force on each atom (B, N, d), given the gains (B, N, k)."""
        gain = gain.movedim(0, -1).contiguous()
        return (gain[:, :, None] * unit_forces).sum(1).movedim(-1, 0)


class BeadNet(nn.Module):
    """A residual MLP on the flattened molecule that predicts displacements and spring gains."""

    def __init__(
        self, springs: SpringForces, embed: Embedding, feature_count: int, width: int, depth: int
    ):
        super().__init__()
        self.springs = springs
        self.embed = embed
        output_count = feature_count + springs.neighbor_index.numel()
        self.mlp = ResidualMLP(output_count + embed.embedding_dim, output_count, width, depth)

    def forward(self, u: Tensor, t: Tensor) -> Tensor:
        x = self.springs.preconditioner.to_denoised(u, t, torch.zeros_like(u))
        strain, unit_forces = self.springs.compute_strains(x, t)
        output = self.mlp(torch.cat([u.flatten(1), self.embed(t), strain.flatten(1)], 1))
        displacement, gain = output.tensor_split([u[0].numel()], 1)
        force = self.springs.sum_forces(gain.view_as(strain), unit_forces)
        return displacement.view_as(u) + force


# ---- the structure network -----------------------------------------------------------------------
# Each residue has one token h, whose input and output vectors are in the residue's local frame. So
# the network is equivariant to rotations, but not to reflections. Lengths are in residue spacings.

ZERO_OFFSET = 8  # the offset of residues i and j is ZERO_OFFSET + i - j, clipped to 0 .. 16
OTHER_CHAIN = 17
NEIGHBOR_COUNT = 6  # per residue, in a pair layer
EDGE_DIM = 32  # the hidden size of that layer
HEAD_COUNT = 4  # of attention
RADIUS_COUNT = 8  # of the forces between residues


class ResidueGeometry(NamedTuple):
    """The residues' geometry in the current denoised structure."""

    position: Tensor  # (B, R, 3), of their trace atoms
    axes: Tensor  # (B, R, 3, 3), their frames
    d: Tensor  # (B, R, R), their distances
    offset: Tensor  # (R, R), in sequence
    damping: Tensor  # (B, R, 1), scales sums over neighbors; below 1 only at high density


class PairLayer(nn.Module):
    """Message passing between the atoms of nearby residues, which learns hydrogen bonds."""

    def __init__(self, atom_count: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Linear(width, 2 * EDGE_DIM)
        self.geometry = nn.Linear(atom_count * atom_count + 3 * atom_count, EDGE_DIM)
        self.offsets = nn.Embedding(OTHER_CHAIN + 1, EDGE_DIM)
        self.hidden = nn.Linear(EDGE_DIM, EDGE_DIM)
        self.message = nn.Linear(EDGE_DIM, width)
        self.head = ZeroInitLinear(EDGE_DIM, atom_count * atom_count)

    def forward(self, h: Tensor, x: Tensor, geometry: ResidueGeometry) -> tuple[Tensor, Tensor]:
        """Given A atoms per residue, x (B, R, A, 3), return an update of h and atom forces."""
        B, R, A, _ = x.shape
        adjacent = (geometry.offset - ZERO_OFFSET).abs() < 2
        j = (geometry.d + 1e3 * adjacent).topk(min(NEIGHBOR_COUNT, R), largest=False).indices
        rows = j + R * torch.arange(B, device=j.device)[:, None, None]  # (B, R, k), into B * R

        def gather_neighbors(values: Tensor) -> Tensor:
            return F.embedding(rows, values.reshape(B * R, -1))

        origin = geometry.position.detach()[:, :, None]
        own_atoms = x - origin
        neighbor_atoms = gather_neighbors(x).view(B, R, -1, 3) - origin  # (B, R, k A, 3)
        proximity = 1 / (0.3 + torch.cdist(neighbor_atoms, own_atoms) ** 2)  # (B, R, k A, A)
        local_features = [v.view(*j.shape, -1) for v in (proximity, neighbor_atoms @ geometry.axes)]
        h_own, h_neighbor = self.tokens(apply_layer_norm(h)).chunk(2, -1)
        edge = gather_neighbors(h_neighbor) + h_own[:, :, None]
        edge += self.geometry(torch.cat(local_features, -1))
        edge += self.offsets(geometry.offset.expand(B, R, R).gather(2, j))
        edge = F.silu(self.hidden(F.silu(edge)))
        gain = (self.head(edge).view(proximity.shape) * proximity).mT
        return self.message(edge.mean(2)), sum_pair_forces(gain, own_atoms, neighbor_atoms)


class StructureBlock(nn.Module):
    """Distance-biased attention, a convolution along the sequence, and pair forces."""

    def __init__(self, in_features: int, out_features: int, width: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(in_features + 3, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width + 3 * HEAD_COUNT, width)
        self.mlp_up = nn.Linear(3 * width, 2 * width)
        self.mlp_down = nn.Linear(width, width)
        self.head = ZeroInitLinear(width, out_features + 2 * RADIUS_COUNT)
        self.log_distance_decay = nn.Parameter(torch.linspace(-2, 1, HEAD_COUNT)[:, None, None])
        self.bias = nn.Parameter(torch.zeros(HEAD_COUNT, OTHER_CHAIN + 1))
        self.cutoff_radii = nn.Buffer(torch.linspace(1, 3, RADIUS_COUNT)[:, None, None])

    def forward(
        self, h: Tensor, local_features: Tensor, geometry: ResidueGeometry
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated tokens, their outputs, and the force on each residue."""
        h = h + self.input_projection(torch.cat([local_features, self.count_contacts(geometry)], 2))
        h = h + self.attend(apply_layer_norm(h), geometry)
        windows = F.pad(apply_layer_norm(h), (0, 0, 1, 1)).unfold(1, 3, 1).mT.flatten(2)
        gate, value = self.mlp_up(windows).chunk(2, -1)
        h = h + self.mlp_down(F.silu(gate) * value)
        output = self.head(apply_layer_norm(h))
        output, a, b = output.tensor_split([-2 * RADIUS_COUNT, -RADIUS_COUNT], -1)
        return h, output, geometry.damping * self.compute_repulsion(a, b, geometry)

    def count_contacts(self, geometry: ResidueGeometry) -> Tensor:
        """Return each residue's contact count, its interchain count, and the latter's mean."""
        contacts = geometry.damping * (8 - 4 * geometry.d).sigmoid()  # about 1 within two spacings
        interchain = (contacts * (geometry.offset == OTHER_CHAIN)).sum(2)
        mean_interchain = interchain.mean(1, keepdim=True).expand_as(interchain)
        return torch.stack([contacts.sum(2) / 4 - 2, interchain, 2 * mean_interchain], 2)

    def attend(self, h: Tensor, geometry: ResidueGeometry) -> Tensor:
        """Attend with a distance bias, to values and to the attended residues' positions."""
        q, k, v = self.qkv(h).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        distance_penalty = self.log_distance_decay.exp() * geometry.d[:, None]
        bias = gather_atoms(self.bias, geometry.offset) - distance_penalty
        attention = (q / math.sqrt(q.shape[-1]) @ k.mT + bias).softmax(-1)  # (B, heads, R, R)
        values = (attention @ v).transpose(1, 2)
        positions = (attention @ geometry.position[:, None]).transpose(1, 2)
        directions = (positions - geometry.position[:, :, None]) @ geometry.axes
        return self.attention_output(torch.cat([values.flatten(2), directions.flatten(2)], -1))

    def compute_repulsion(self, a: Tensor, b: Tensor, geometry: ResidueGeometry) -> Tensor:
        """Return sum_j w_ij (c_i - c_j), where w_ij = sum_r a_ir (1 + b_jr) kernel_rij."""
        d = geometry.d[:, None]
        distant = (geometry.offset - ZERO_OFFSET).abs() > 2
        # (B, radii, R, R)
        kernel = (1 - d / self.cutoff_radii).relu().square() * (4 * distant / (d + 0.1))
        # Sum over j first, by matrix products, so that no gradient passes through an (R, R) tensor.
        c = geometry.position[:, None]
        sender = 1 + b.mT[..., None]
        forces = (kernel @ sender) * c - kernel @ (sender * c)  # (B, radii, R, 3)
        return (a.mT[..., None] * forces).sum(1)


class TorsionForces(nn.Module):
    """Forces that rotate each torsion, with gains that are a Fourier series in its angle."""

    def __init__(self, torsion_indices: Tensor, in_features: int) -> None:
        super().__init__()
        self.torsion_indices = nn.Buffer(torsion_indices)
        self.head = ZeroInitLinear(in_features, 6 * len(torsion_indices))

    def forward(self, x: Tensor, time_features: Tensor) -> Tensor:
        atoms = gather_atoms(x, self.torsion_indices)
        phase = compute_torsions(atoms)[..., None] * x.new_tensor([1, 2, 3])
        harmonics = torch.cat([phase.cos(), phase.sin()], 2)  # (B, T, 6)
        gain = (self.head(time_features).view(harmonics.shape) * harmonics).sum(2)
        # Each outer atom moves normal to its plane, and its bonded inner atom the opposite way.
        a, b, c, d = atoms.unbind(2)
        normal_a = build_frames(b, a, c)[..., 1]
        normal_d = build_frames(c, d, b)[..., 1]
        forces = gain[..., None, None] * torch.stack([normal_a, -normal_a, -normal_d, normal_d], 2)
        index = self.torsion_indices.flatten()
        return torch.zeros_like(x).index_add(1, index, forces.flatten(1, 2))


class StructureNet(nn.Module):
    """A stack of blocks, each of which refines the current denoised structure.

    `length_scale` is the residue spacing: 3.8 A in a protein. The last `pair_layers` blocks have a
    pair layer. With `composite`, chains and residues have separate displacement outputs.
    """

    def __init__(
        self,
        springs: SpringForces,
        embed: Embedding,
        topology: Topology,
        length_scale: float,
        config: Config,
    ):
        super().__init__()
        self.springs = springs
        self.embed = embed
        self.topology = topology
        self.length_scale = length_scale
        self.max_neighbors = config.max_neighbors
        self.composite = config.composite and config.method == "multiscale"
        self.build_index_buffers(topology)
        R, S = self.residue_atoms.shape
        gain_count = S * springs.neighbor_index.shape[1]
        # 3 S adjacent atoms, 6 distant, 3 S inputs, 1 origin and S outputs
        vector_count = 7 * S + 7
        displacement_count = 2 + S  # of the chain, the residue and each atom
        self.residue_embedding = nn.Parameter(0.3 * torch.randn(R, config.width))
        self.time_projection = nn.Linear(embed.embedding_dim, config.width)
        in_features = 3 * vector_count + gain_count
        out_features = 3 * displacement_count + gain_count
        self.blocks = nn.ModuleList(
            StructureBlock(in_features, out_features, config.width) for _ in range(config.depth)
        )
        self.pair_layers = nn.ModuleDict()  # by block index
        for i in reversed(range(config.depth)):
            if len(self.pair_layers) < config.pair_layers:
                self.pair_layers[str(i)] = PairLayer(self.pair_atoms.shape[1], config.width)
        self.torsion_layers = nn.ModuleList()
        if config.torsion_forces:
            self.torsion_layers.extend(
                TorsionForces(topology.find_torsions(), config.width) for _ in range(config.depth)
            )

    def build_index_buffers(self, topology: Topology) -> None:
        """Precompute the indices of the atoms that each residue reads and writes."""
        S = int(topology.atom_counts.max())
        slots = torch.arange(S).minimum(topology.atom_counts[:, None] - 1)  # pads with the last
        residue_atoms = topology.first_atom[:, None] + slots
        self.residue_atoms = nn.Buffer(residue_atoms)  # (R, S)
        slot = torch.arange(len(topology.residue)) - topology.first_atom[topology.residue]
        self.atom_slot = nn.Buffer(topology.residue * S + slot)  # (N,), into `residue_atoms`
        backbone, side_chain = residue_atoms.tensor_split([4], 1)
        # A pair layer reads the backbone, and the last atom of the side chain.
        self.pair_atoms = nn.Buffer(torch.cat([backbone, side_chain[:, -1:]], 1))
        frame_atoms = self.springs.neighbor_index[topology.trace_index, :2]  # a CA's N and C
        self.frame_atoms = nn.Buffer(frame_atoms.sort().values.T)

        i = torch.arange(len(residue_atoms))[:, None]
        chain = topology.trace_chain
        first_index = torch.searchsorted(chain, chain)[:, None]  # of each residue's chain
        last_index = torch.searchsorted(chain, chain, right=True)[:, None] - 1
        adjacent = (i + torch.tensor([-1, 0, 1])).clamp(first_index, last_index)
        distant = (i + torch.tensor([-4, -3, -2, 2, 3, 4])).clamp(first_index, last_index)
        self.adjacent_atoms = nn.Buffer(residue_atoms[adjacent].flatten(1))  # (R, 3 S)
        self.distant_atoms = nn.Buffer(topology.trace_index[distant])  # (R, 6)
        offset = (ZERO_OFFSET + i - i.T).clamp(0, 2 * ZERO_OFFSET)
        self.offset = nn.Buffer(offset.where(chain[:, None] == chain, OTHER_CHAIN))

    def forward(self, u: Tensor, t: Tensor) -> Tensor:
        h: Tensor = self.residue_embedding  # the residues' tokens
        f = torch.zeros_like(u)  # the accumulated output, which determines the denoised structure x
        time_features = self.time_projection(self.embed(t))[:, None]
        for name, block in self.blocks.named_children():
            x = self.springs.preconditioner.to_denoised(u, t, f)
            strain, unit_forces = self.springs.compute_strains(x, t)
            x = x / self.length_scale
            geometry, features = self.compute_local_features(x, u, f)
            h = h + time_features
            if name in self.pair_layers:
                atoms = gather_atoms(x.detach(), self.pair_atoms)
                message, forces = self.pair_layers[name](h, atoms, geometry)
                h = h + message
                f = f.index_add(1, self.pair_atoms.flatten(), forces.flatten(1, 2))
            if self.torsion_layers:
                f = f + self.torsion_layers[int(name)](x.detach(), time_features)
            residue_strain = gather_atoms(strain, self.residue_atoms).flatten(2)
            h, output, repulsion = block(h, torch.cat([features, residue_strain], 2), geometry)
            displacements, gains = output.tensor_split([3 * (2 + self.residue_atoms.shape[1])], -1)
            gain = gather_atoms(gains.reshape(len(x), -1, strain.shape[2]), self.atom_slot)
            force = self.springs.sum_forces(gain, unit_forces)
            f = f + self.compute_displacements(displacements, geometry) + force
            f = f + gather_atoms(repulsion, self.topology.residue)
        return f

    def compute_local_features(
        self, x: Tensor, u: Tensor, f: Tensor
    ) -> tuple[ResidueGeometry, Tensor]:
        """Return the residues' geometry, and their neighbors, u and f in their local frames."""
        c = gather_atoms(x, self.topology.trace_index)
        previous_atom, next_atom = gather_atoms(x.detach(), self.frame_atoms).unbind(1)
        axes = build_frames(previous_atom, c.detach(), next_atom)
        origin = c[:, :, None]
        adjacent = gather_atoms(x, self.adjacent_atoms) - origin
        distant = gather_atoms(x, self.distant_atoms) - origin
        inputs = gather_atoms(u, self.adjacent_atoms)
        outputs = gather_atoms(f, self.residue_atoms)
        vectors = torch.cat([2 * adjacent, distant, inputs, origin / 3, outputs], 2)
        # At high noise the denoised structure collapses, and each residue neighbors all others.
        d = compute_distances(c.detach())
        damping = (self.max_neighbors / (d < 3).sum(2, keepdim=True).to(d)).clamp_max(1)
        return ResidueGeometry(c, axes, d, self.offset, damping), (vectors @ axes).flatten(2)

    def compute_displacements(self, displacements: Tensor, geometry: ResidueGeometry) -> Tensor:
        """Rotate each residue's outputs from its local frame into a displacement per atom."""
        displacements = displacements.unflatten(-1, (-1, 3)) @ geometry.axes.mT  # (B, R, 2 + S, 3)
        atoms = gather_atoms(displacements[:, :, 2:].flatten(1, 2), self.atom_slot)
        if not self.composite:
            return atoms
        chains, residues = gather_atoms(displacements[:, :, :2], self.topology.residue).unbind(2)
        return self.topology.combine_outputs(chains, residues, atoms)


# ---- denoiser wrappers: symmetry, repulsion and guidance -----------------------------------------
# Each takes a denoiser and returns another, so it works with any sampler and needs no training.


def find_rigid_structure(x: Tensor) -> Tensor | None:
    """Return the mean structure, if at least 8 examples are all close to it, or else None."""
    superposed = kabsch(x, x[0])
    mean_structure = superposed.mean(0)
    reflection = mean_structure.flip(1)  # swapping two axes is a reflection
    error = (superposed - mean_structure).norm(dim=2).mean(1)
    reflection_error = (kabsch(x, reflection) - reflection).norm(dim=2).mean(1)
    if len(x) >= 8 and (1.5 * error < reflection_error).all():
        return mean_structure
    return None


def wrap_reflection_correction(D: Denoiser, mean_structure: Tensor) -> Denoiser:
    """Reflect outputs whose chirality differs from a rigid structure's. The exact D's never does.

    Global chirality is determined at high noise, where a network learns least, and then persists.
    """

    def denoise(x: Tensor, sigma: float) -> Tensor:
        denoised = D(x, sigma)
        u, _, vt = torch.linalg.svd(denoised.detach().mT @ mean_structure.to(x))
        is_reflected = (u @ vt).det() < 0
        # Choose the reflection with the least displacement.
        axis = u[..., -1:] * is_reflected[:, None, None]
        return denoised - 2 * denoised @ axis @ axis.mT

    return denoise


def compute_signed_volumes(x: Tensor, centers: Tensor) -> Tensor:
    """Return the signed volume of each center (K, 4): an atom and three of its neighbors."""
    return (x[:, centers[:, 1:]] - x[:, centers[:, :1]]).det()


def find_stereocenters(x: Tensor, topology: Topology) -> Tensor:
    """Return the centers of fixed chirality in x (in angstroms), ordered to positive volume."""
    bonded = topology.get_hop_mask(1).fill_diagonal_(False)
    branch_atoms = (bonded.sum(1) > 2).nonzero()
    centers = torch.cat([branch_atoms, bonded[branch_atoms[:, 0]].argsort(stable=True)[:, -3:]], 1)
    both_orders = torch.cat([centers, centers[:, [0, 2, 1, 3]]])
    # The signed volume of a planar center is near 0.
    return both_orders[compute_signed_volumes(x, both_orders).mean(0) > 1.5]


def wrap_chirality_correction(D: Denoiser, centers: Tensor) -> Denoiser:
    """Reflect each inverted stereocenter through its neighbors' plane, before it becomes fixed."""

    def denoise(x: Tensor, sigma: float) -> Tensor:
        denoised = D(x, sigma)
        index = centers.to(x.device)
        atom, a, b, c = gather_atoms(denoised, index).unbind(2)
        normal = F.normalize((b - a).cross(c - a, dim=-1), dim=-1)
        height = ((atom - a) * normal).sum(-1, keepdim=True)  # positive if it is inverted
        return denoised.index_add(1, index[:, 0], -2 * height.relu() * normal)

    return denoise


def wrap_repulsion(
    D: Denoiser, contact_distances: Tensor, sigma_min: float, sigma_max: float
) -> Denoiser:
    """From sigma_min to sigma_max, move each atom of an overlapping pair by half the overlap."""
    pairs = (contact_distances > 0).triu(1).nonzero().T
    min_distance = contact_distances[*pairs]

    def denoise(x: Tensor, sigma: float) -> Tensor:
        denoised = D(x, sigma)
        if not sigma_min <= sigma <= sigma_max:
            return denoised
        i, j = pairs.to(x.device)
        atoms = denoised.movedim(0, -1).contiguous()  # (N, 3, B): gathering whole rows is fastest
        v = atoms[i] - atoms[j]
        d = compute_norm(v.detach().mT)
        gain = (min_distance.to(d)[:, None] - d).relu() / d
        displacement = gain[:, None] * v / 2
        return atoms.index_add(0, i, displacement).index_add(0, j, -displacement).movedim(-1, 0)

    return denoise


def wrap_rg_guidance(
    D: Denoiser, rg: float, examples: Tensor, noise: NoiseFn, covariance: Tensor
) -> Denoiser:
    """Condition D on the radius of gyration, by a Kalman update that is linear in Rg^2.

    The output moves by (rg^2 - its expected Rg^2) covariance(x, Rg^2) / variance(Rg^2). By
    Tweedie's formula the clean data's covariance given x is sigma^2 dD/dx times that of the noise.
    """

    def denoise(x: Tensor, sigma: float) -> Tensor:
        # D returns a posterior mean, whose Rg^2 is below that of the data: measure the difference.
        clean = examples.to(x)
        denoiser_mse = (D(clean + sigma * noise(clean), sigma) - clean).square().sum(-1).mean()
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            denoised = centre(D(x, sigma))
            rg_squared = compute_rg(denoised) ** 2
            (gradient,) = torch.autograd.grad(rg_squared.sum(), x)
        # The covariance of x with Rg^2, and then the variance of Rg^2.
        cross_covariance = sigma**2 * project_features(gradient, covariance.to(x))
        tolerance = denoiser_mse**2 / 2 + (0.02 * rg**2) ** 2  # includes the linearization error
        variance = (2 * denoised * cross_covariance).sum(-1).mean(-1).abs() + tolerance
        gain = (rg**2 - rg_squared - denoiser_mse) / variance
        return denoised + per_example(gain, x) * cross_covariance

    return denoise


class GuidedVAE(VAE):
    @override
    def select_latent(self, candidates: Tensor, eps: Tensor, rg: float = 0) -> Tensor:
        """Solve for latents that decode to `rg`. There are local minima, so start from the best."""
        if not rg:
            return super().select_latent(candidates, eps)
        radii = torch.stack([compute_rg(self.decode(z)[0]) for z in candidates.unbind(1)], 1)
        z = candidates[torch.arange(len(eps)), (radii - rg).abs().argmin(1)]
        for _ in range(60):
            with torch.enable_grad():
                mean, std = self.decode(z.requires_grad_())
                error = compute_rg(mean + std * eps) / rg - 1
                (gradient,) = torch.autograd.grad(error.sum(), z)
            newton_step = per_example(error / (compute_norm(gradient) ** 2 + 1e-3), z) * gradient
            z = z.detach() - newton_step.clamp(-0.2, 0.2)
        return z


# ---- the molecule transform ----------------------------------------------------------------------


class AtomLabel(NamedTuple):
    """The identifiers of an atom in a structure file."""

    chain: str
    number: str  # of its residue, with any insertion code
    residue: str
    name: str
    element: str


def normalize_pose(examples: ndarray, scale: float = 1, pose: str = "keep") -> Tensor:
    x = (centre(torch.from_numpy(examples).double()) / scale).float()
    if pose == "principal":
        return x @ compute_principal_axes(x)
    return x


def compute_contact_distances(labels: list[AtomLabel], topology: Topology) -> Tensor:
    """Return sums of van der Waals radii (N, N) in angstroms, or 0 within three bonds."""
    element_radii = {"N": 1.55, "O": 1.52, "S": 1.8}
    radius = torch.tensor([element_radii.get(label.element, 1.7) for label in labels])
    polar = radius < 1.6  # N and O may hydrogen-bond
    sums = torch.where(polar[:, None] & polar, 2.9, radius[:, None] + radius)
    return sums * ~topology.get_hop_mask(3)


def compute_js_divergence(p: Tensor, q: Tensor) -> float:
    """Return the Jensen-Shannon divergence in bits: H(mixture) minus the mean of H(p), H(q)."""
    H_mixed, H_p, H_q = (torch.special.entr(pmf).sum() for pmf in ((p + q) / 2, p, q))
    return float(H_mixed - (H_p + H_q) / 2) / math.log(2)


def compute_min_distances(x: Tensor) -> Tensor:
    """Return the minimum distance (N, N) of each atom pair, over up to 200 examples."""
    closest = torch.cdist(x[0], x[0])
    for example in subsample_rows(x, min(200, 2**29 // closest.numel())):
        closest = closest.minimum(torch.cdist(example, example))
    return closest


@dataclass(kw_only=True)
class MoleculeTransform(DataTransform):
    """For beads, or labeled atoms in angstroms. It centers them and divides by `scale`.

    `length_scale` is the residue spacing.
    """

    scale: float
    pose: str
    topology_tensors: tuple[Tensor, Tensor, Tensor]  # the arguments of Topology
    springs: TensorDict
    rg_range: Tensor  # the minimum and maximum radius of gyration, in the data's units
    mean_structure: Tensor | None = None  # if the molecule is rigid
    unsaved_structure: Tensor | None = None  # a training example in that role, so never saved
    contact_distances: Tensor | None = None  # (N, N), the range of the repulsion
    stereocenters: Tensor | None = None

    def __post_init__(self) -> None:
        self.labels = [AtomLabel(*label) for label in self.labels]
        self.topology = Topology(*self.topology_tensors)

    @override
    def to_dict(self) -> Kwargs:
        return asdict(self) | dict(labels=list(map(tuple, self.labels)), unsaved_structure=None)

    @override
    def normalize(self, examples: ndarray, rng: Seeded | None = None) -> Tensor:
        x = normalize_pose(examples, self.scale, self.pose)
        if rng and self.pose == "random":
            return x @ draw_rotations(x, rng)
        return x

    @override
    def denormalize(self, x: Tensor, noisy: bool = False) -> ndarray:
        return (centre(x).double() * self.scale).numpy()

    def get_noise_covariance(self, config: Config) -> Tensor:
        """Return the covariance (N, N) of the method's noise."""
        noise_weights = config.weights if config.method == "multiscale" else (0, 0, 1)
        return compute_noise_covariance(self.topology, noise_weights)

    def fit_noise_levels(self, x: Tensor, config: Config) -> None:
        """Fit the PCA, and noise levels from the stiffest spring to the largest component."""
        self.pca = fit_whitened_pca(x, self.get_noise_covariance(config))
        data_std = float(x.std())
        # Take each atom's stiffest spring, and then the median over atoms.
        spring_std = float(self.springs["variance"].amin(1).sqrt().median())
        min_scale = max(spring_std, 0.002 * data_std)
        clipped_scale = min(min_scale, 0.03 * data_std)
        max_scale = 2 * float(self.pca["std"].max())
        P_mean = math.log(min_scale * max_scale) / 2
        # A planar chain's direction of curvature is determined at high noise.
        if self.shape[1] == 2:
            P_mean += 0.8
        P_std = math.log(max_scale / clipped_scale) / 5
        self.sigmas = config.sigmas or (clipped_scale / 3, max_scale, P_mean, P_std)

    def fit_contact_distances(self, x: Tensor) -> None:
        """Repel atoms almost to van der Waals contact, but not past their minimum in the data."""
        van_der_waals = compute_contact_distances(self.labels, self.topology) - 0.2
        closest = compute_min_distances(x)
        self.contact_distances = closest.minimum(van_der_waals.float() / self.scale)
        if self.mean_structure is not None:  # most pairs never come close, so skip them for speed
            self.contact_distances[closest > 6 / self.scale] = 0

    @override
    def build_method(self, config: Config) -> Method:
        if config.method == "vae":
            return GuidedVAE(self.shape, config.latent, config.width, config.depth)
        if config.method == "ddpm":
            beta = betas(config.schedule, config.timesteps)
            ddpm = ExtendedDDPM(self.build_network(config, VelocityPreconditioner(beta)), beta)
            ddpm.predicts_v = config.network != "plain"
            ddpm.is_centered = True
            return ddpm
        pca = self.build_preconditioner(config)
        net = self.build_network(config, pca)
        if config.method == "edm":
            return PCAEDM(net, pca, self.sigmas)
        method = PCAMultiscale(
            net,
            pca,
            self.sigmas,
            chain=self.topology.chain,
            residue=self.topology.residue,
            weights=config.weights,
            level_weights=config.level_weights,
            aligned=config.aligned,
        )
        if config.push_pull:
            bonded = self.topology.get_hop_mask(3)
            method.push_pull = partial(
                compute_push_pull_loss, config.push_pull, bonded, self.length_scale
            )
        return method

    def build_network(
        self, config: Config, preconditioner: PCAPreconditioner | VelocityPreconditioner
    ) -> nn.Module:
        embed = build_time_embedding(config)
        if config.network == "plain":
            return MLP(math.prod(self.shape), embed, config.width, config.depth)
        springs = SpringForces(preconditioner, **self.springs)
        if config.network == "mlp":
            return BeadNet(springs, embed, math.prod(self.shape), config.width, config.depth)
        topology = Topology(*self.topology_tensors)  # a copy, which moves to the network's device
        return StructureNet(springs, embed, topology, self.length_scale, config)

    @override
    def get_block_size(self, config: Config) -> int:
        if config.network == "structure":
            return 2048 // len(self.topology.trace_index)
        return super().get_block_size(config)

    @override
    def wrap_sampling_denoiser(
        self,
        D: Denoiser,
        method: Diffusion,
        config: Config,
        rg: float = 0,
        reference_samples: Tensor | None = None,
    ) -> Denoiser:
        structure = self.mean_structure
        if self.unsaved_structure is not None:
            structure = self.unsaved_structure
        if config.pose == "random":
            D = wrap_random_rotation(D, method.rng)
            if structure is not None:
                D = wrap_reflection_correction(D, structure)
        if self.stereocenters is not None:
            D = wrap_chirality_correction(D, self.stereocenters)
        if self.contact_distances is not None:
            D = wrap_repulsion(
                D, self.contact_distances, self.length_scale / 200, self.length_scale / 4
            )
        if reference_samples is not None:
            D = wrap_rg_guidance(
                D, rg, reference_samples, method.noise, self.get_noise_covariance(config)
            )
        if config.aligned and config.pose != "keep":
            return lambda x, sigma: kabsch(D(x, sigma), x)
        return D

    @override
    def prepare_guidance(self, model: Model, **guidance_targets: float) -> Kwargs:
        """Molecules accept `rg`, a radius of gyration."""
        if guidance_targets.keys() != {"rg"}:
            return super().prepare_guidance(model, **guidance_targets)
        rg = guidance_targets["rg"]
        low, high = self.rg_range
        is_in_range = 0.999 * low <= rg <= 1.001 * high  # the message rounds them
        require(is_in_range, f"--rg {rg:g} is outside the data's {low:.4g} to {high:.4g}")
        if model.config.method == "vae":
            return dict(rg=rg / self.scale)
        reference_samples = model.sample(min(16, model.block_size))  # to measure the error of D
        return dict(rg=rg / self.scale, reference_samples=self.normalize(reference_samples))

    @override
    def tune_after_training(self, model: Model) -> None:
        """Autoguidance corrects blur but can overshoot, so select its weight against the data."""
        config = model.config
        if not (config.guidance_candidates and model.data):
            return
        n = min(1500, math.ceil(config.steps * config.batch / 170))  # a fraction of training's cost
        device = str(create_zeros((), model.method).device)
        reference = self.compute_histograms(model.data.draw_examples(10_000))
        divergences = {}
        for guidance in config.guidance_candidates:
            config.guidance = guidance
            generated = self.compute_histograms(model.sample(n, device=device))
            divergences[guidance] = max(map(compute_js_divergence, generated, reference))
        off, on = config.guidance_candidates
        # A small difference is sampling noise.
        if divergences[on] >= 0.75 * divergences[off]:
            config.guidance = off
        log_message(f"selected guidance {config.guidance} by comparing samples at {off} and {on}")

    def compute_histograms(self, examples: ndarray) -> list[Tensor]:
        """Return 18-bin histograms of the radius of gyration and of each torsion."""
        x = self.normalize(examples)
        low, high = self.rg_range / self.scale
        rg = ((compute_rg(x) - low) / (high - low + 1e-6)).clamp(0, 1)
        angles = compute_torsions(x[:, self.topology.find_torsions()]) / math.tau + 0.5
        return [values.histc(18, 0, 1) / len(x) for values in (rg, *angles.T)]


TRANSFORMS["MoleculeTransform"] = MoleculeTransform

# ---- large molecules with one fold ---------------------------------------------------------------
# A folded protein fluctuates by a few angstroms and is about forty across. Under random rotations a
# network must learn the whole structure before the fluctuations. So each example is aligned to the
# mean structure, and the PCA is fitted to the residual.


class FoldTransform(MoleculeTransform):
    @override
    def normalize(self, examples: ndarray, rng: Seeded | None = None) -> Tensor:
        assert self.mean_structure is not None
        return kabsch(normalize_pose(examples, self.scale), self.mean_structure)

    @override
    def fit_noise_levels(self, x: Tensor, config: Config) -> None:
        mean = x.mean(0)
        super().fit_noise_levels(x - mean, config)
        self.pca["mean"] = mean
        # As for points, the largest components determine the conformational state, at high noise.
        self.pca["std"].clamp_(max=2 * float((x - mean).std()))
        sigma_min, sigma_max, P_mean, P_std = self.sigmas
        self.sigmas = sigma_min, sigma_max, P_mean + 0.75, P_std


TRANSFORMS["FoldTransform"] = FoldTransform


def get_fold_config(data: Data) -> Config:
    """EDM with the bead network. A higher learning rate or more steps degrades the bonds."""
    steps = round(np.clip(45 * math.sqrt(len(data.train_indices)), 500, 3000))
    batch = 64 if data.shape[0] <= 500 else 32
    config = Config(
        pose="fold", lr=0.005, steps=steps, batch=batch, shard_size=batch // 2, sampler_steps=40
    )
    return replace(config, repulsion=bool(data.labels), correct_chirality=bool(data.labels))


# ---- the base class of molecular data ------------------------------------------------------------

MAX_RESIDUES = 1024


class MoleculeData(Data):
    @cached_property
    def topology(self) -> Topology:
        """The chains, residues and bonds."""
        raise NotImplementedError

    @cached_property
    def mean_structure(self) -> Tensor | None:
        return find_rigid_structure(normalize_pose(self.draw_examples(256)))

    @override
    def get_tuned_config(self, overrides: Kwargs) -> Config:
        if self.is_large_fold(overrides):
            return get_fold_config(self)
        return self.get_rotation_config(overrides)

    def is_large_fold(self, overrides: Kwargs) -> bool:
        """Return whether to superpose the examples. Options of the other networks disable it."""
        groups = {OPTIONS[name].group for name in overrides}
        choices = overrides.keys() & {"method", "network", "pose"}
        if choices or groups & {"multiscale", "structure network"}:
            return False
        large = len(self.topology.trace_index) >= 40 or self.shape[0] > 256
        # Fewer than 20 examples would be memorized.
        return large and len(self.is_validation) >= 20 and self.mean_structure is not None

    def get_rotation_config(self, overrides: Kwargs) -> Config:
        """Return the defaults for training under random rotations."""
        raise NotImplementedError

    def get_network_config(self, overrides: Kwargs) -> Config:
        """Select the structure network for 3-D molecules, and an MLP for all others."""
        config = Config(pose="random", lr=0.01)
        if overrides.get("method") == "vae":
            config.pose = "principal"
        elif self.shape[1] == 3 and overrides.get("network", "structure") == "structure":
            return self.apply_structure_defaults(config, overrides)
        d = math.prod(self.shape)
        complexity = min(d, 64) / 64  # a short chain needs fewer steps
        config.steps = round(estimate_mlp_steps(len(self.train_indices), complexity))
        config.width = min(64 + 16 * (d // 16), 512)
        return config

    def apply_structure_defaults(self, config: Config, overrides: Kwargs) -> Config:
        config = replace(config, network="structure", torsion_forces=True)
        # A bead costs as much as four atoms.
        atom_count = max(self.shape[0], 4 * len(self.topology.trace_index))
        config.batch = int(np.clip(4096 // atom_count, 2, 32))
        # Use two shards, unless they would be so small that the threads contend for the GIL.
        config.shard_size = max(math.ceil(config.batch / 2), 1536 // atom_count)
        # More atoms have more clashes to resolve.
        config.sampler_steps = min(24 + atom_count // 8, 60)
        n = len(self.train_indices)
        config.steps = round(np.clip(max(45 * math.sqrt(n), min(2.2 * n, 8000)), 1000, 10_000))
        # In a short run the guide is still untrained, and a high eta narrows the Rg distribution.
        if overrides.get("steps", config.steps) >= 2500:
            config.eta = 3.0
            if "guidance" not in overrides:
                config.guidance_candidates = 1.0, 2.2
        return config

    def get_method_textbook_config(self, overrides: Kwargs, method: str) -> Config:
        """Return the textbook recipe of `method`, or of the method that the user set."""
        overrides = {"method": method} | overrides
        if overrides["method"] == "ddpm":
            overrides = {"network": "plain"} | overrides
        config = apply_textbook_defaults(self.get_tuned_config(overrides))
        config = replace(
            config, torsion_forces=False, pair_layers=0, repulsion=False, correct_chirality=False
        )
        if config.method != "multiscale":
            return config
        return replace(
            config,
            scale=False,
            pose="keep",
            sigma_data=16.0,
            sigmas=(4e-4 * 16, 80 * 16, math.log(16) - 1.2, 1.5),
            weights=(8.2, 1.6, 1.3),
            level_weights=(1, 1, 1),
            composite=False,
            aligned=True,
            push_pull=1.0,
            sampler="euler",
            eta=0.0,
        )

    @override
    def resolve_overrides(self, overrides: Kwargs) -> Kwargs:
        resolved = dict(overrides)
        if overrides.get("weights") == ("data",):
            x = normalize_pose(self.draw_examples())
            resolved["weights"] = fit_noise_weights(x, self.topology)
        for name in overrides.keys() & {"weights", "level_weights"}:
            resolved[name] = parse_level_weights(name, resolved[name])
        return resolved

    @override
    def get_option_groups(self, config: Config) -> set[str]:
        groups = super().get_option_groups(config) | {"molecules"}
        if config.network == "structure":
            groups.add("structure network")
        if self.labels and config.method != "vae":
            groups.add("structures")
        return groups

    @override
    def validate_config(self, config: Config) -> None:
        if config.network == "structure":
            is_supported = self.shape[1] == 3 and config.width % 4 == 0
            expected = "3-D molecules and a --width that is a multiple of 4"
            actual = f"{self.shape[1]}-D and {config.width}"
            require(is_supported, f"--network structure needs {expected}, got {actual}")
            check_parameter_count(11 * config.depth * config.width**2)
        else:
            message = "--method multiscale needs 3-D molecules, and --network structure"
            require(config.method != "multiscale", message)
            check_parameter_count(config.depth * config.width**2)

    @override
    def create_transform(self, config: Config) -> MoleculeTransform:
        examples = self.draw_examples()
        topology = self.topology
        scale = 1.0
        if config.scale:
            scale = float(normalize_pose(examples).std(correction=0))
        require(scale, "every molecule is a single point")
        x = normalize_pose(examples, scale, config.pose)
        trace = x[:, topology.trace_index]
        spacings = compute_rms_distances(trace).fill_diagonal_(math.inf).amin(1)
        transform_type = FoldTransform if config.pose == "fold" else MoleculeTransform
        transform = transform_type(
            kind=self.kind,
            shape=self.shape,
            dtype=examples.dtype.name,
            labels=self.labels,
            length_scale=float(spacings.median().nan_to_num(posinf=2)),  # inf for a single residue
            scale=scale,
            pose=config.pose,
            topology_tensors=(topology.chain, topology.residue, topology.bonds),
            springs=fit_springs(x),
            rg_range=scale * torch.stack(compute_rg(x).aminmax()),
        )
        if self.mean_structure is not None:
            transform.mean_structure = self.mean_structure / scale
        if config.repulsion:
            transform.fit_contact_distances(x)
        if config.correct_chirality:
            transform.stereocenters = find_stereocenters(scale * subsample_rows(x, 256), topology)
        if config.method in ("edm", "multiscale"):
            transform.fit_noise_levels(transform.normalize(examples), config)
        return transform


def parse_level_weights(name: str, values: Sequence) -> tuple[float, float, float]:
    with suppress(ValueError):
        chain, residue, atom = map(float, values)
        if min(chain, residue) >= 0 and atom > 0 and math.isfinite(chain + residue + atom):
            return chain, residue, atom
    raise ValueError(
        f"{format_flag(name)} must be 3 non-negative numbers, the last above 0, got {values}"
    )


def select_validation_frames(n: int) -> ndarray:
    return select_validation(np.arange(n) * 50 // n)  # consecutive frames are correlated


def compute_bond_lengths(x: ndarray, bonds: ndarray) -> ndarray:
    return np.linalg.norm(x[:, bonds[:, 0]] - x[:, bonds[:, 1]], axis=2)


def check_bond_lengths(x: ndarray, bonds: ndarray, min_threshold: float = 0) -> None:
    """Reject frames with a bond that is longer than `min_threshold` and far above the median."""
    if len(bonds) == 0:
        return
    lengths = compute_bond_lengths(x, bonds)
    low, median, high = np.quantile(lengths, [0.25, 0.5, 0.75])
    broken = (lengths > max(min_threshold, 3 * (median + high - low))).any(1)
    cause = f"frame {broken.argmax() + 1} has a broken bond ({broken.sum()} of {len(x)} frames do)"
    require(not broken.any(), f"{cause}: if a periodic box splits them, unwrap them first")


# ---- beads ---------------------------------------------------------------------------------------


class BeadData(MoleculeData):
    """The frames of a trajectory (n, beads, 2 or 3), with no labels."""

    kind = "conformations"

    @cached_property
    @override
    def topology(self) -> Topology:
        """Infer bonds as the minimum spanning tree, without its long or highly variable edges."""
        x = normalize_pose(self.draw_examples())
        tree_edges = find_spanning_tree(compute_rms_distances(x).numpy())
        # Broken frames can exclude consecutive pairs from the tree.
        consecutive = np.array(list(pairwise(range(self.shape[0]))))
        pairs = np.r_[tree_edges, consecutive]
        low, median = np.quantile(compute_bond_lengths(self.x, pairs), [0.25, 0.5], axis=0)
        variability = median - low  # these quantiles are robust to broken frames
        typical_length = np.median(median[: len(tree_edges)])
        is_short = median < 2.5 * typical_length
        is_stiff = variability < 5 * np.median(variability[: len(tree_edges)]) + typical_length / 10
        check_bond_lengths(self.x, pairs[is_short & is_stiff])
        bonds = tree_edges[(is_short & is_stiff)[: len(tree_edges)]]
        starts = torch.ones(self.shape[0])  # a chain starts at a bead that no bond spans
        for i, j in bonds:
            starts[i + 1 : j + 1] = 0
        return Topology(starts.cumsum(0), torch.arange(len(starts)), torch.from_numpy(bonds))

    @override
    def get_rotation_config(self, overrides: Kwargs) -> Config:
        config = self.get_network_config(overrides)
        method = "edm"
        if self.shape[1] == 2:
            config = replace(config, batch=256, lr=0.02, eta=1.5)
        elif self.topology.counts[0] == 1:
            config.eta = 2.0
        else:  # several chains
            config = replace(config, level_weights=(4, 3, 1), eta=0.7)
            if config.network == "structure":
                method = "multiscale"
        return apply_method_defaults(config, overrides.get("method", method))

    @override
    def get_textbook_config(self, overrides: Kwargs) -> Config:
        config = self.get_method_textbook_config(overrides, "ddpm")
        config = replace(config, batch=overrides.get("batch", 256), width=256, scale=False)
        config.steps = 200 * math.ceil(len(self.train_indices) / config.batch)  # 200 epochs
        if config.method == "ddpm":
            config = replace(config, timesteps=200, pose="principal")
        return config


def find_spanning_tree(d: ndarray) -> ndarray:
    """Return the edges i < j of the minimum spanning tree of d (N, N), by Prim's algorithm."""
    in_tree = np.arange(len(d)) == 0
    nearest = np.zeros(len(d), int)  # each bead's nearest bead in the tree
    edges = []
    while not in_tree.all():
        tree_distance = d[range(len(d)), nearest]
        bead = np.where(in_tree, math.inf, tree_distance).argmin()
        edges.append(sorted([nearest[bead], bead]))
        in_tree[bead] = True
        nearest[d[bead] < tree_distance] = bead
    return np.array(sorted(edges))


def from_frames(x: ndarray) -> BeadData:
    _, beads, d = x.shape
    is_valid = beads > 2 and d in (2, 3)
    require(is_valid, f"the data has shape {x.shape}: it must be (n, d) or (n, beads > 2, 2 or 3)")
    require(beads <= MAX_RESIDUES, f"{beads} beads: the limit is {MAX_RESIDUES}")
    return BeadData(to_float_array(x), select_validation_frames(len(x)), [])


# ---- atoms ---------------------------------------------------------------------------------------

BACKBONE = "N", "CA", "C", "O"


class AtomData(MoleculeData):
    """Whole molecules in angstroms, with an AtomLabel for each atom."""

    kind = "structures"

    @cached_property
    @override
    def topology(self) -> Topology:
        x = normalize_pose(self.draw_examples())
        return infer_topology(compute_rms_distances(x), self.labels)

    @override
    def get_rotation_config(self, overrides: Kwargs) -> Config:
        config = self.get_network_config(overrides)
        method = overrides.get("method", "edm")
        if config.network == "structure":
            method = overrides.get("method", "multiscale")
        config = replace(config, pair_layers=2, repulsion=method != "vae", correct_chirality=True)
        return apply_method_defaults(config, method)

    @override
    def get_textbook_config(self, overrides: Kwargs) -> Config:
        return self.get_method_textbook_config(overrides, "multiscale")


@dataclass
class WindowData(AtomData):
    """Windows of consecutive residues. They overlap, so x is (residues, atoms per residue, 3)."""

    starts: ndarray  # (examples, chains), the first residue of each window
    residues: int  # per window

    def __getitem__(self, rows: ndarray | slice) -> ndarray:
        x = self.x[self.starts[rows][..., None] + np.arange(self.residues)]
        return x.reshape(len(x), -1, 3)

    @override
    def compute_fingerprint(self) -> str:
        return compute_sha256(self.x) + compute_sha256(self.starts)

    @override
    def is_large_fold(self, overrides: Kwargs) -> bool:
        return False

    @override
    def apply_structure_defaults(self, config: Config, overrides: Kwargs) -> Config:
        config = super().apply_structure_defaults(config, overrides)
        config.torsion_forces = False  # there are no side chains
        config.steps = round(min(45 * math.sqrt(len(self.train_indices)), 10_000))
        config.guidance_candidates = ()
        if overrides.get("steps", config.steps) >= 8000:
            config.guidance = 2.6  # it improves strand pairing
        return config

    @override
    def get_network_config(self, overrides: Kwargs) -> Config:
        return replace(super().get_network_config(overrides), sampler_steps=60, eta=5.0)


def infer_topology(d: Tensor, labels: list[AtomLabel]) -> Topology:
    """Infer levels from the labels, and bonds from the mean distances d, in angstroms."""

    def enumerate_runs(keys: list) -> Tensor:
        return torch.tensor([0] + [a != b for a, b in pairwise(keys)]).cumsum(0)

    chain = enumerate_runs([label.chain for label in labels])
    residue = enumerate_runs([(label.chain, label.number) for label in labels])
    is_large_atom = torch.tensor([label.element not in ("C", "N", "O") for label in labels])
    bonded = d < 1.8 + 0.35 * (is_large_atom[:, None] | is_large_atom)  # C-C is 1.53, and S-S 2.05
    if residue[-1] + 1 == len(labels):  # CA atoms alone
        bonded = (d < 4.3).tril(1)
    return Topology(chain, residue, bonded.triu(1).nonzero())


def create_backbone_labels(
    chains: int, residues: int, names: Sequence[str] = BACKBONE
) -> list[AtomLabel]:
    sites = product("ABC"[:chains], range(1, residues + 1), names)
    return [AtomLabel(chain, str(number), "GLY", name, name[0]) for chain, number, name in sites]


def generate_helix_bundles(n: int = 2000, chains: int = 3, residues: int = 8) -> AtomData:
    """Generate bundles of alpha helices with random rotation, tilt, shift and twist."""
    rng = np.random.default_rng(0)
    radius = np.array([1.56, 2.28, 1.68, 1.95])  # of N, CA, C and O about the helix's axis
    phase = np.radians([-26.8, 0, 26.8, 20.5])
    spin, tilt, shift = np.moveaxis(rng.normal(0, [3, 0.15, 1.5], (n, chains, 1, 1, 3)), -1, 0)
    twist = np.radians(rng.normal(100, 1, (n, chains, residues, 1))).cumsum(2)
    w = radius * np.exp(1j * (spin + twist + phase))  # a complex product is a rotation in a plane
    z = 1.5 * (np.arange(residues)[:, None] - residues / 2) + [-0.92, 0, 1.07, 2.26] + shift
    yz = (w.imag + 1j * z) * np.exp(1j * (tilt + 0.25))
    placement = np.exp(2j * np.pi * np.arange(chains) / chains)[:, None, None]
    xy = (w.real + 5.8 + 1j * yz.real) * placement
    x = np.stack([xy.real, xy.imag, yz.imag], -1).reshape(n, -1, 3).astype(np.float32)
    return AtomData(x, select_validation(np.arange(n)), create_backbone_labels(chains, residues))


# ==== 5. File formats =============================================================================
# This part completes the Python library, except for evaluation. It reads arrays, tables and
# structures as Data, and writes samples and models. `train` and `load`, at its end, connect them to
# part 3.

import csv
import gzip
import io
import re
import shlex
import shutil
import signal
import warnings
import zipfile
from collections import Counter
from contextlib import ExitStack, redirect_stderr
from functools import cache
from itertools import combinations, compress, count, groupby, islice, zip_longest
from string import ascii_letters
from typing import TYPE_CHECKING, NoReturn, TextIO

if TYPE_CHECKING:  # gemmi and matplotlib are optional, and imported where they are used
    import gemmi
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from pandas import DataFrame  # type: ignore[import-untyped]

type Strings = Sequence[str]

# ---- safe file access ----------------------------------------------------------------------------


def read_decompressed(path: Path) -> bytes:
    """Return a file's contents, decompressed if its name ends in .gz."""
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with wrap_errors(f"cannot decompress {path.name}: $error"):
        return gzip.decompress(path.read_bytes())


def resolve_output_path(name: FilePath) -> Path:
    """Resolve symbolic links in `name`, which must be a regular file or not exist."""
    path = Path(name).resolve()
    is_regular = os.path.basename(name) and (path.is_file() or not path.exists())
    require(is_regular, f"cannot write {name}: it is a directory, a pipe or a device")
    return path


@contextmanager
def open_atomic(name: FilePath) -> Iterator[TextIO]:
    """Open a temporary text file, with bytes under `.buffer`, and rename it to `name` on exit."""
    path = resolve_output_path(name)
    temporary_path = path.with_name(f".{os.getpid()}.{Path(name).name}")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            with suppress(FileNotFoundError):
                # A checkpoint inherits the mode of its model file.
                shutil.copymode(str(path).removesuffix(".part"), temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror or error}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def prepare_output_path(
    name: FilePath | None, force: bool, *suffixes: str, data: object = None
) -> None:
    """Validate an output path before the work starts. Even `force` never overwrites the data."""
    if name is None:
        return
    path = resolve_output_path(name)
    has_valid_suffix = not suffixes or Path(name).suffix.lower() in suffixes
    require(has_valid_suffix, f"cannot write {name}: the name must end in {', '.join(suffixes)}")
    if path.exists():
        source = Path(resolve_source_path(data) or os.devnull)
        data_files = [
            file.resolve() for file in source.rglob("*") if STRUCTURE_FILE.search(file.name)
        ]
        require(path not in [source, *data_files], f"cannot write {name}: it is the data")
        require(force, f"{name} exists: add --force to overwrite it")
    with wrap_errors(f"cannot write {name}: $error"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            os.stat(f"{path}.nanodiff-lock")  # fails if this, the longest derived name, is too long
    require(os.access(path.parent, os.W_OK), f"cannot write {name}: its directory is read-only")


# ---- arrays --------------------------------------------------------------------------------------

POLYMER_URL = (
    "https://github.com/whitead/dmol-book/raw/"
    "c27ecd39dd031635a3bf9bc267cb40fae82cd348/data/long_paths.npz"
)
POLYMER_SHA256 = "ccfdc2415231191f818d46e717e06ad8403b0c6dacb7790c3ec64f4f70234610"


def read_array(path: Path) -> Data:
    with wrap_errors(f"{path} is damaged or is not an array of numbers"):
        loaded = np.load(path, mmap_mode="r")  # so that its size is checked before it is read
        if isinstance(loaded, ndarray):
            loaded = {"": loaded}
        arrays = dict(loaded)
    require(len(arrays) == 1, f"{path} contains the arrays {list(arrays)}: save only one")
    (x,) = arrays.values()
    return from_points_or_frames(x)


def from_points_or_frames(x: ndarray) -> Data:
    if np.ndim(x) == 3:
        return from_frames(np.asanyarray(x))
    return from_array(x)


def download_polymer() -> Path:
    """Download and cache a 12-bead trajectory by Andrew D. White (dmol.pub, CC BY-NC 3.0)."""
    path = Path(torch.hub.get_dir(), "nanodiff_long_paths.npz")
    if not path.exists():
        prepare_output_path(path, force=True)
        hint = f"get {POLYMER_URL} and pass it as --data"
        with wrap_errors(f"cannot download the polymer ($error): {hint}"):
            torch.hub.download_url_to_file(POLYMER_URL, str(path), POLYMER_SHA256, progress=False)
    return path


# ---- tables --------------------------------------------------------------------------------------
# Unambiguous input is parsed, ambiguous input is rejected with a hint, and skipped lines are
# logged. The data starts at the first full row that has a number. The header is the first line
# above it with a name for each column.

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# One number with a currency, a unit or thousands marks, such as $ 3, 12 kg or EUR 1,234.50.
AMOUNT = re.compile(
    r"(?!.*(?i:\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)))"  # but not a date
    r"(\W*|.* (?=\d+[.,]\d))\d+([ ,.']\d{3})*([.,]\d*)?([dDeE][-+]?\d+)?(\D*|\D+[23])"
)
MISSING = re.compile(r"(?i)|#?N/?A|<NA>|NaN|null|None|\?|[-+]?inf(inity)?")
COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")  # such as 20240131
DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d*,(?!\d{3}$)\d+)([eE].*)?")  # 1,500 is ambiguous
IN_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})?|0")
COMMENT = re.compile(r" *(#+!? |#+$|@ |@TYPE)")  # the last two are from .xvg files
type Row = Sequence[str]
type Rows = dict[int, Row]  # by line number


def split_cells(lines: list[str], separator: str, strict: bool = False) -> Rows:
    """Parse the lines as CSV, and return the non-empty rows."""
    texts = (line.strip(" ") + "\n" for line in lines)  # a quoted cell may span lines
    csv.field_size_limit(2**31 - 1)  # by default, a line of over 128 KB may fail as one cell
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=strict)
    rows: Rows = {}
    for row in reader:
        cells = tuple(map(str.strip, row))  # the garbage collector untracks tuples, but not lists
        if any(cells):
            rows[reader.line_num] = cells
    return rows


def count_filled_cells(row: Row) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    n = len(row)
    while n and not row[n - 1]:
        n -= 1
    return n


def count_numbers(row: Row) -> int:
    return sum(1 for cell in row if NUMBER.fullmatch(cell))


def detect_separator(lines: list[str]) -> str:
    """Return the separator that yields most numbers. The comma, a decimal mark too, loses ties."""
    last_lines = [line for line in lines if line.strip()][-50:]

    def count_parsed(separator: str) -> int:
        rows = split_cells(last_lines, separator).values()
        return sum(count_numbers(row) for row in rows if len(row) > 1)

    candidates = [
        candidate
        for candidate in "\t;|,"
        if count_parsed(candidate) or all(candidate in line for line in last_lines)
    ]
    if candidates:
        return max(candidates, key=count_parsed)
    is_single_column = sum(" " in line.strip() for line in last_lines) < len(last_lines) / 2
    return "\t" if is_single_column else " "  # an absent separator keeps a multi-word name intact


def to_float(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def is_numeric_header(line: int, rows: Rows) -> bool:
    """Return whether the first row is a header such as 2019,2020. Raise if it is ambiguous."""
    columns = zip_longest(*islice(rows.values(), 200), fillvalue="")
    numeric = [column for column in columns if NUMBER.fullmatch(column[0])]
    cells = np.array([column for column in numeric if count_numbers(column) > 1]).T
    if cells.size == 0:
        return False
    x = np.vectorize(to_float)(cells)
    is_integer = np.char.isdecimal(cells)
    first = x[0]
    below = x[1:][np.isfinite(x[1:]).all(1)]
    if len(below) == 0:
        return False

    # A number is atypical if it is far outside its column's range, or an integer above fractions.
    low, high = below.min(0), below.max(0)
    is_far = (np.maximum(low - first, first - high) > high - low) & (len(below) > 6)
    is_above_fractions = is_integer[0] & (is_integer[1:].mean(0) < 0.25)
    is_atypical = is_far | (is_above_fractions & (cells[1:] != cells[0]).all(0))
    # Numeric column names usually form a series.
    differences = np.diff(first)
    is_range = np.array_equal(first, range(len(first)))
    is_monotonic = all(differences >= 0) or all(differences <= 0)
    is_years = is_year(first).all() and is_monotonic
    is_series = is_years or (is_range and is_integer[0].all())
    is_increasing = len(first) > 1 and all(differences > 0)

    is_curve = any((np.diff(x, axis=0) > 0).all(0))  # its first row may be 0,1
    if is_series and is_atypical.all() and len(first) > 1 and not is_curve:
        return True
    ambiguous_cases = [
        # country,2020 above fractions
        is_series and is_atypical.any(),
        # 1990,1995 above counts
        is_years and differences.any() and not is_year(below).all(),
        # 0,1,2,3,4 only once
        is_series and len(first) > 4 and not (below == first).all(1).any(),
        # 900,400 above small numbers
        len(first) > 1 and is_far.all(),
        # 5,10 above fractions
        is_increasing and is_atypical.all() and (len(first) > 2 or not is_integer[1:].any()),
    ]
    hint = "if a header, start the line with '# '; if data, add a header above it"
    require(not any(ambiguous_cases), f"row {line} could be a header or data: {hint}")
    return False


def is_year(x: ndarray) -> ndarray:
    return np.isin(x, range(1700, 2201))


def is_units_row(row: Row) -> bool:
    """Distinguish units from a data row without plain numbers, such as NA,NA or $4,12 kg."""
    missing = any(cell and MISSING.fullmatch(cell) for cell in row)
    return not missing and sum(1 for cell in row if AMOUNT.fullmatch(cell)) <= len(row) / 2


def pop_header(rows: Rows, width: int, separator: str) -> tuple[int, Row]:
    """Remove the rows above the data. Return the header's line number and cells, if any."""
    above: Rows = {}
    headers: list[int] = []
    for line, row in list(islice(rows.items(), 1000)):
        number_count = count_numbers(row)
        if headers and (number_count or not is_units_row(row)):
            break
        cell_count = count_filled_cells(row)
        is_full = number_count and (cell_count >= width or number_count == cell_count)
        first_cells = (below[0] for below in islice(rows.values(), 1, None))
        has_index_column = not row[0] and is_label_column(list(first_cells), "")
        if is_full and not has_index_column and not is_numeric_header(line, rows):
            break
        above[line] = rows.pop(line)
        if len(row) >= width and cell_count >= min(width, 2):  # a title fills only one cell
            headers.append(line)
    require(rows, "the file has no rows of numbers")
    if headers:
        headers = [line for line in headers if count_filled_cells(above[line]) == width] or headers
        line = headers[0]
        has_units = width > 1 and headers[-1] == line + 1
        cause = f"{format_items('line', headers)} could each be the header"
        require(len(headers) == 1 or has_units, f"{cause}: remove any title or units")
        name_count = count_filled_cells(above[line])
        column_count = max(map(len, rows.values()))
        cause = f"row {line} has {name_count} names for {column_count} columns"
        hint = "quote any name with a space or comma, or remove a title or extra name"
        require(name_count <= column_count, f"{cause}: {hint}")
        return line, above[line][: max(width, name_count)]
    if not above:
        return 0, []
    return parse_short_header(*above.popitem(), rows, width, separator)


def parse_short_header(
    line: int, row: Row, rows: Rows, width: int, separator: str
) -> tuple[int, Row]:
    """A line with too few names is a title, or a header that lacks only the index column's."""
    name_count = count_filled_cells(row)
    first_column = [row[0] for row in rows.values()]
    if name_count == width - 1 and is_label_column(first_column, ""):  # R's index has no name
        return line, ["", *row[: width - 1]]
    has_decimal_commas = separator == "," and "." not in "".join(first_column)
    is_title = name_count == 1 and not has_decimal_commas
    hint = "remove it if it is a title, and any commas or spaces within numbers"
    require(is_title, f"row {line} has {name_count} names for {width} columns: {hint}")
    return 0, []


def read_rows(text: str) -> tuple[Row, Rows, str]:
    """Return a table's header, if it has one, its rows, padded to equal width, and separator."""
    lines = io.StringIO(text, newline=None).read().split("\n")
    comments = {n for n, line in enumerate(lines, 1) if COMMENT.match(line)}
    uncommented = ["" if n in comments else line for n, line in enumerate(lines, 1)]
    separator = detect_separator(uncommented)
    rows = split_cells(uncommented, separator, strict=True)  # or an unclosed quote would hide rows
    with_numbers = filter(count_numbers, rows.values())
    widths = Counter(map(count_filled_cells, islice(with_numbers, 10_000)))
    require(widths, "the file has no rows of numbers")
    nonempty_lines = {*rows, *comments}
    width = max(widths, key=lambda width: widths[width])

    header_line = min(rows) - 1  # numpy writes the header as a comment above the data
    comment = lines[header_line - 1] if header_line else ""
    header = split_cells([comment[2:]], separator).get(1, [])
    if not (comment.startswith("# ") and len(header) == width and count_numbers(rows[min(rows)])):
        header_line, header = pop_header(rows, width, separator)
    width = max(width, len(header))
    for line, row in rows.items():
        if len(row) != width:
            cell_count = count_filled_cells(row)
            require(cell_count <= width, f"row {line} has {cell_count} cells, not {width}")
            rows[line] = [*row, *[""] * width][:width]

    skipped = sorted(nonempty_lines - {header_line, *rows})
    for line in skipped:  # a label may start with # or @ too
        row = split_cells([lines[line - 1]], separator).get(1, [])
        has_data_numbers = count_numbers(row) == count_numbers(rows[max(rows)])
        is_ambiguous = line in comments and count_filled_cells(row) == width and has_data_numbers
        hint = "remove it, or put its first cell in quotes"
        require(not is_ambiguous, f"row {line} could be a comment or data: {hint}")
    if skipped:
        log_message(f"skipped as titles, units or comments: {format_items('line', skipped)}")
    return header, rows, separator


# ---- column and row selection --------------------------------------------------------------------

LABEL_NAME = re.compile(
    r"(?i:label|class|target|cluster|group|index|date|rownames|unnamed: 0)|.*[a-z]I[dD]"
    r"|(?i:(.*[ _.-]|u?subj|subject|patient|person|participant|user|customer|case|record)?id)"
)
STATISTICS: dict[str, Callable] = {  # by a word in a summary row's label: its possible values
    "(sub|grand)?total|sum|overall": lambda x: [x.sum(0), x.mean(0)],
    "mean|average|avg|median": lambda x: [x.mean(0), np.ma.median(x, 0)],
    "min|minimum|lowest": lambda x: [x.min(0)],
    "max|maximum|highest": lambda x: [x.max(0)],
    r"s\.?d|std|std?\.? ?devp?|deviation": lambda x: [x.std(0), x.std(0, ddof=1)],
    "varp?|variance": lambda x: [x.var(0), x.var(0, ddof=1)],
    r"s\.?e\.?m?|err|error|stderr": lambda x: [x.std(0, ddof=1) / x.count(0) ** 0.5],
    "n|count": lambda x: [x.count(0)],
}
WORD_TEMPLATE = r"(?i)(\b|_)({})s?(\b|_)"  # matches a whole word, or its plural
SUMMARY_LABEL = re.compile(WORD_TEMPLATE.format("|".join(STATISTICS)))


def is_label_column(cells: Strings, name: str) -> bool:
    """Detect a row index, identifiers, class codes, text, dates and times."""
    if any(all(cell == str(k) for k, cell in enumerate(cells, first)) for first in (0, 1)):
        return True
    counts = {cell: n for cell, n in Counter(cells).items() if not MISSING.fullmatch(cell)}
    mostly_repeats = len(counts) <= len(cells) / 2
    is_integral = not any(re.search(r"[.,]\d*[1-9]|[eE]-\d", cell) for cell in counts)
    if is_integral and LABEL_NAME.fullmatch(name):
        return True
    if all(map(NUMBER.fullmatch, counts)):
        widths = {len(cell.removesuffix(".0").lstrip("-")) for cell in counts}
        is_long_code = is_integral and mostly_repeats and len(widths) == 1 and min(widths) >= 7
        is_timestamp = re.search(r"(?i)time|epoch|^ts$|_at$", name)
        return (is_long_code and not is_timestamp) or all(map(COMPACT_DATE.fullmatch, counts))
    if sum(n for cell, n in counts.items() if AMOUNT.fullmatch(cell)) <= sum(counts.values()) / 2:
        return True
    # Amounts share one unit, but for a typo. Categories such as 1st, 2nd or 3, 4, 5+ do not.
    units = Counter(re.sub(r"^[-+]|[\d.,]", "", cell) for cell in cells if cell in counts)
    is_amount = len(counts) > 1 and units.total() - max(units.values()) <= 1
    return is_integral and mostly_repeats and len(counts) <= 20 and not is_amount


def parse_column(
    cells: Strings, lines: Sequence[int], decimal_mark: str, separator: str
) -> ndarray:
    """Parse the cells as numbers with this decimal mark, and missing values as NaN."""
    other_mark = {".": ",", ",": "."}[decimal_mark]
    numbers = list(map(to_float, cells))
    for line, cell, number in zip(lines, cells, numbers):
        is_parsed = math.isfinite(number) or MISSING.fullmatch(cell)
        if not is_parsed or other_mark in cell or "_" in cell:  # Python would read 1_2 as 12
            raise ValueError(f"{cell!r} in row {line} is not a plain number like 1{decimal_mark}5")
    if all(IN_THOUSANDS.fullmatch(cell) or MISSING.fullmatch(cell) for cell in cells):
        marked = next((cell for cell in cells if decimal_mark in cell), None)
        has_hundreds = any(len(cell) == 3 and cell.isdecimal() for cell in cells)
        is_ambiguous = marked and (has_hundreds or (separator, decimal_mark) == (";", "."))
        require(not is_ambiguous, f"{marked} could be thousands (if not, write {marked}0)")
    return np.where(np.isfinite(numbers), numbers, math.nan)


def matches_statistic(values: ndarray, rows: ndarray, statistic: Callable) -> bool:
    """Return whether `values` (d,) is this statistic of the rows (n, d), and not one of them.

    Most values must match within rounding, or all within 50% and outside the rows' range.
    """
    rows = np.ma.masked_invalid(rows[:, np.isfinite(values)])
    values = values[np.isfinite(values)]
    if len(rows) < 2 or len(values) == 0:
        return False
    decimals = np.array([len(np.format_float_positional(v).partition(".")[2]) for v in values])
    tolerance = 0.501 * 0.1**decimals + np.minimum(0.002 * abs(values), 0.05 * rows.std(0))
    error = abs(np.ma.stack(statistic(rows)) - values).min(0).filled(math.inf)
    is_exact = error <= tolerance
    is_outside = (values < rows.min(0)) | (values > rows.max(0))
    is_rare = (rows.data == values).sum(0) <= 1 + len(rows) / 10  # a common value is no evidence
    matches = is_exact | (is_outside & (error < abs(values) / 2) & (len(rows) >= 10))
    evidence = is_exact * (is_rare + 0.1 * is_outside)  # one of two values may match by chance
    return bool(matches.all() or evidence.mean() > 0.5)


def find_labeled_summaries(x: ndarray, column: Strings) -> Iterator[int]:
    """Yield the first row of each label that names a statistic, if all its rows hold that."""
    labels = {cell for cell in set(column) if cell.count(" ") < 5 and SUMMARY_LABEL.search(cell)}
    is_example = np.array([cell not in labels for cell in column])
    block = np.cumsum(np.diff(is_example, prepend=False))  # numbers the runs of either kind

    def is_summary(i: int, statistic: Callable) -> bool:
        """Try the run of examples above row i, the run below it, all examples, and all rows."""
        groups = block == block[i] - 1, block == block[i] + 1, is_example, np.arange(len(x)) != i
        return any(matches_statistic(x[i], x[group], statistic) for group in groups)

    for label, pattern in product(labels, STATISTICS):
        if re.search(WORD_TEMPLATE.format(pattern), label):
            rows = [i for i, cell in enumerate(column) if cell == label]
            if all(is_summary(i, STATISTICS[pattern]) for i in rows):
                yield rows[0]


def find_unlabeled_summaries(x: ndarray) -> ndarray:
    """Mask the rows that sum all others or all rows above or, near the end, hold their mean."""
    x = np.nan_to_num(x)
    n, d = x.shape
    sum_above = x.cumsum(0) - x
    max_above = np.roll(np.maximum.accumulate(abs(x)), 1, axis=0)
    is_summary = np.isclose(x, [sum_above, x.sum(0) - x], 1e-3, 0).all(2).any(0)
    is_summary &= (abs(x) > 3 * max_above).any(1) & (np.arange(n) * d >= 10)  # not by chance
    for k in range(max(4, n - 3), n):
        tolerance = x[:k].std(0) * min(1e-6 ** (1 / d), 0.05)  # a false positive rate of 1e-6
        has_new_value = (x[:k] != x[k]).all(0).any()
        for statistic in sum_above[k], sum_above[k] / k:
            is_summary[k] |= has_new_value and all(abs(x[k] - statistic) <= tolerance)
    return is_summary


def check_summary_rows(x: ndarray, label_columns: Sequence[Strings], lines: Sequence[int]) -> None:
    """Raise ValueError if a row summarizes other rows."""
    is_summary = find_unlabeled_summaries(x) | find_unlabeled_summaries(x[::-1])[::-1]
    for column in label_columns:
        is_summary[list(find_labeled_summaries(x, column))] = True
    cause = f"row {lines[int(is_summary.argmax())]} looks like a total or other summary"
    require(not is_summary.any(), f"{cause}: remove it, or if it is an example, rename or move it")


def select_columns(names: list[str], columns: list[Strings], has_index: bool) -> list[int]:
    """Return the indices of all columns but labels and sparse ones, and log those."""
    kept = []
    for j, (name, cells) in enumerate(zip(names, columns)):
        missing_count = sum(n for cell, n in Counter(cells).items() if MISSING.fullmatch(cell))
        if missing_count > len(cells) / 3:
            log_message(f"dropped column {name!r}: over a third is missing (--columns keeps it)")
        elif (j == 0 and has_index) or is_label_column(cells, name):
            log_message(f"dropped column {name!r}: labels, dates or identifiers (see --columns)")
        else:
            kept.append(j)
    return kept


def parse_columns(columns: list[Strings], names: Row, lines: list[int], separator: str) -> ndarray:
    """Return the columns as (n, d). If some cannot be used, raise with the others as --columns."""
    has_commas = any(DECIMAL_COMMA.fullmatch(cell) for cells in columns for cell in cells[:200])
    x = np.full((len(lines), len(columns)), math.nan)
    errors = {}
    for j, cells in enumerate(columns):
        try:
            x[:, j] = parse_column(cells, lines, "," if has_commas else ".", separator)
        except ValueError as error:
            errors[j] = str(error)
    order = np.isnan(x).sum(0).argsort()  # the most complete column first
    incomplete_fractions = np.logical_or.accumulate(np.isnan(x[:, order]), 1).mean(0)
    for j in order[incomplete_fractions > 0.5].tolist():
        errors.setdefault(j, "with it, over half of the rows have a missing cell")
    usable = ",".join(name for j, name in enumerate(names) if j not in errors)
    for j, cause in errors.items():
        require(usable, f"column {names[j]}: {cause}")
        hint = f"fix it, or pass --columns={shlex.quote(usable)}"
        raise ValueError(f"column {names[j]}: {cause}; {hint}")
    return x


def from_table_rows(
    header: Row, rows: Rows, separator: str, selected_columns: Strings
) -> PointData:
    """Create a data set from the complete rows of the selected columns, or of the default ones."""
    lines = list(rows)
    columns: list[Strings] = [[row[j] for row in rows.values()] for j in range(len(rows[lines[0]]))]
    names = [name or f"#{i}" for i, name in enumerate(header, 1)]
    names = names or [str(j + 1) for j in range(len(columns))]
    for name in selected_columns:
        require(names.count(name) == 1, f"{name!r} is not exactly one of the columns {names}")
    kept = [names.index(name) for name in selected_columns]
    kept = kept or select_columns(names, columns, bool(header) and not header[0])
    require(kept, "the table has no column of numbers")

    x = parse_columns([columns[j] for j in kept], [names[j] for j in kept], lines, separator)
    is_complete = np.isfinite(x).all(1)
    check_summary_rows(x, [column for j, column in enumerate(columns) if j not in kept], lines)
    if not is_complete.all():
        excluded = format_items("line", np.array(lines)[~is_complete])
        count = f"{(~is_complete).sum()} of {len(x)} rows"
        log_message(f"{count} have a missing cell, and are excluded: {excluded}")
    names = [names[j] for j in kept]
    log_message(f"read {is_complete.sum()} rows; kept columns: {', '.join(names)}")
    return from_array(x[is_complete], names if header else [])


def read_table(path: Path, selected_columns: Strings) -> PointData:
    with (
        wrap_errors(f"{path} is not an array, PDB or mmCIF: save it as CSV in UTF-8", UnicodeError),
        wrap_errors(f"{path} has a stray quote mark, or is not a table: $error", csv.Error),
    ):
        table = read_rows(read_decompressed(path).decode("utf-8-sig"))
    return from_table_rows(*table, selected_columns)


def read_dataframe(frame: DataFrame, selected_columns: Strings) -> PointData:
    """Read a pandas DataFrame by the same rules as its CSV."""
    lines = frame.to_csv(index=False, header=False, lineterminator="\n").split("\n")
    rows = split_cells(["", *lines], ",")  # numbered as if below a header
    require(rows, "the table has no rows")
    return from_table_rows(
        [str(name).strip() for name in frame.columns], rows, ",", selected_columns
    )


def write_table(file: TextIO, x: ndarray, transform: DataTransform, separator: str) -> None:
    """Write one example per row, under the column names."""
    formats = ["%s"] * math.prod(transform.shape)
    for j, decimals in enumerate(getattr(transform, "decimals", [])):
        if decimals is not None:
            formats[j] = f"%.{decimals}f"
    if transform.labels:  # a leading quote keeps a spreadsheet from evaluating a name
        names = [re.sub(r"^(?=[=@]|[-+].*[(|])", "'", name) for name in transform.labels]
        csv.writer(file, delimiter=separator, lineterminator="\n").writerow(names)
    np.savetxt(file, x.reshape(len(x), -1), formats, separator)


type Writers = dict[str, Callable]  # by file suffix; the first is used for stdout
TABLE_WRITERS: Writers = {
    ".csv": partial(write_table, separator=","),
    ".tsv": partial(write_table, separator="\t"),
    ".txt": partial(write_table, separator=" "),
}
WRITERS: dict[str, Writers] = {}  # for the kinds of data that are not written as tables


# ---- reading structures --------------------------------------------------------------------------

STRUCTURE_FILE = re.compile(r"(?i)\.(pdb\d*|ent|cif|mmcif)(\.gz)?$")
CAPS = "ACE", "NME", "NMA", "NH2", "NHE"
RENUMBER_HINT = "give each residue, caps included, its own number, and each chain its own id"


class Atom(NamedTuple):
    element: str
    position: list[float]


type Atoms = dict[str, Atom]  # of a residue, by name
type Protein = dict[tuple[str, str, str], Atoms]  # by chain, number and residue name


def read_models(path: Path) -> gemmi.Structure:
    import gemmi

    text = read_decompressed(path)
    with wrap_errors(f"cannot parse {path.name}: $error"):
        if path.name.lower().removesuffix(".gz").endswith("cif"):
            for name in "id", "type_symbol", "label_alt_id", "label_asym_id", "Cartn_z":
                is_missing = b"_atom_site." in text and f"_atom_site.{name}".encode() not in text
                require(not is_missing, f"it lacks the column _atom_site.{name}")
            return gemmi.read_structure_string(text, False, gemmi.CoorFormat.Mmcif)
        # Some tools end frames with END, or number every model 1. Old files have line numbers.
        text = re.sub(rb"\n(END|MODEL)\b.*", b"\nENDMDL", b"\n" + text)
        overflow = re.search(rb"\n(ATOM  |HETATM).{24,47}\*", text)  # gemmi would read it as 0
        require(not overflow, "a coordinate is written as ****, because it was too large")
        return gemmi.read_pdb_string(text, max_line_length=78, split_chain_on_ter=True)


@cache
def is_standard_residue(name: str) -> bool:
    import gemmi

    return name in CAPS or gemmi.find_tabulated_residue(name).is_amino_acid()


def read_residue(residue: gemmi.Residue) -> Atoms:
    """Return the heavy atoms, backbone first, of an amino acid, a cap, or any N-CA-C residue."""
    if not is_standard_residue(residue.name):
        names = {atom.name for atom in residue}
        is_bead = names == {"CA"} and not residue.name.startswith("CA")  # not calcium
        if not (is_bead or {"N", "CA", "C"} <= names):
            return {}
    atoms: Atoms = {}
    altloc = next((atom.altloc for atom in residue if atom.has_altloc()), None)  # keep the first
    for atom in residue:
        if atom.has_altloc() and atom.altloc != altloc:
            continue
        name = atom.name
        element = atom.element.name
        initial = name.lstrip("0123456789")[:1]
        if initial in ("H", "C", "N", "O", "S") and element not in ("Se", "Cl"):
            element = initial  # without an element column, CA would be calcium and HG mercury
        if name in atoms:
            require(atom.has_altloc(), f"residue {residue.seqid} repeats: {RENUMBER_HINT}")
        elif element not in ("H", "D"):
            atoms[name] = Atom(element, atom.pos.tolist())
    return {name: atoms[name] for name in BACKBONE if name in atoms} | atoms


def are_bonded(previous: Atoms, following: Atoms) -> bool:
    """Return whether a peptide bond joins two residues, or for CA traces whether one could."""
    if "C" in previous and "N" in following:
        return math.dist(previous["C"].position, following["N"].position) <= 2.0
    are_beads = list(previous) == list(following) == ["CA"]
    return are_beads and math.dist(previous["CA"].position, following["CA"].position) <= 4.3


def read_protein(model: gemmi.Model) -> Protein:
    """Read one model. A chain ends at TER or a new id or segment, unless a bond continues it."""
    protein: Protein = {}
    used_numbers: dict[str, set[str]] = defaultdict(set)  # each chain's residue numbers
    previous: Atoms = {}
    chain = ""
    for part in model:
        for _, residues in groupby(part, lambda residue: residue.segment):
            is_segment_start = True
            for residue in residues:
                atoms = read_residue(residue)
                number = str(residue.seqid)
                if atoms and is_segment_start and not are_bonded(previous, atoms):
                    chain = part.name
                    if used_numbers[chain] and (not chain or number in used_numbers[chain]):
                        chain = next(name for name in map(str, count(1)) if not used_numbers[name])
                # Only an alternate conformation may repeat a number.
                if atoms and number in used_numbers[chain]:
                    require(residue[-1].has_altloc(), f"residue {number} repeats: {RENUMBER_HINT}")
                elif atoms:
                    protein[chain, number, residue.name] = previous = atoms
                    used_numbers[chain].add(number)
                    is_segment_start = False
    require(protein, "it has no protein residues (only DNA, RNA or ligands?)")
    positions = [atom.position for atoms in islice(protein.values(), 9) for atom in atoms.values()]
    distances = list(map(math.dist, positions, positions[1:]))
    require(np.median(distances or 1) >= 1, "its bonds are too short: is it in nanometers?")
    return protein


def infer_expected_bonds(x: ndarray, labels: list[AtomLabel]) -> ndarray:
    """Bond each atom to the nearest earlier atom in its own or the preceding residue.

    `infer_topology` would omit exactly the bonds that are stretched in broken frames.
    """
    chain = np.array([label.chain for label in labels])
    number = np.array([int(label.number.rstrip(ascii_letters)) for label in labels])
    adjacent = (chain[:, None] == chain) & (abs(number[:, None] - number) <= 1)
    eligible = np.tril(adjacent, -1)
    d = compute_rms_distances(subsample_rows(torch.from_numpy(x), 100))
    nearest = np.where(eligible, d, math.inf).argmin(1)
    return np.c_[range(len(d)), nearest][eligible.any(1)]


def from_ensemble(models: gemmi.Structure) -> AtomData:
    """Create a data set from the atoms that are present in every model."""
    first = read_protein(models[0])
    sites = [(key, name) for key in first for name in first[key]]
    labels = [AtomLabel(*key, name, first[key][name].element) for key, name in sites]
    is_within_limits = len(labels) <= MAX_FEATURES and len(first) <= MAX_RESIDUES
    limits = f"{MAX_FEATURES} atoms or {MAX_RESIDUES} residues"
    require(is_within_limits, f"it exceeds the limit of {limits}")
    x = np.empty((len(models), len(labels), 3), np.float32)
    shared = np.ones(len(labels), bool)
    for i, protein in enumerate(map(read_protein, models)):
        message = f"model {i + 1} does not have the residues of model 1: is it truncated?"
        require(protein.keys() == first.keys(), message)
        shared &= [name in protein[key] for key, name in sites]
        x[i, shared] = [protein[key][name].position for key, name in compress(sites, shared)]
    require(shared.sum() > max(2, len(labels) / 2), "the models do not share most of their atoms")
    x = x[:, shared]
    labels = list(compress(labels, shared))
    require(np.isfinite(x).all(), "some coordinates are not numbers")
    check_bond_lengths(x, infer_expected_bonds(x, labels), min_threshold=12)
    chains = {label.chain for label in labels}
    log_message(
        f"models: {len(models)}, chains: {len(chains)}, residues: {len(first)}\n"
        f"kept the protein's heavy atoms that every model has: {len(labels)} of {len(shared)}"
    )
    return AtomData(x, select_validation_frames(len(x)), labels)


def find_contact_pairs(ca: Tensor, a: ndarray, b: ndarray, n: int) -> ndarray:
    """Return the pairs of n-residue windows, starting in a and b, with 10 CA pairs within 8 A."""
    close = torch.cdist(ca[a[0] : a[-1] + n], ca[b[0] : b[-1] + n]) < 8
    contacts = close.unfold(0, n, 1).sum(2).unfold(1, n, 1).sum(2).numpy()
    i, j = np.nonzero(contacts[np.ix_(a - a[0], b - b[0])] >= 10)
    return np.c_[a[i], b[j]]


class Windows(NamedTuple):
    coordinates: ndarray  # (residues, atoms per residue, 3)
    starts: ndarray  # (examples, chains)


def extract_windows(protein: Protein, n: int, chains: int) -> Windows:
    """Return each unbroken window of n backbone residues, or each interchain pair in contact."""
    for atoms, name in product(protein.values(), ("OT1", "OC1", "O1")):  # a chain's last O
        if name in atoms:
            atoms.setdefault("O", atoms[name])
    names = BACKBONE if any(len(atoms) > 1 for atoms in protein.values()) else ("CA",)
    complete = {key: atoms for key, atoms in protein.items() if set(names) <= set(atoms)}
    require(complete, "no residue has all of N, CA, C and O")
    positions = [[atoms[name].position for name in names] for atoms in complete.values()]
    coordinates = np.array(positions, np.float32)
    require(np.isfinite(coordinates).all(), "some coordinates are not numbers")
    segment = np.cumsum([0] + [not are_bonded(a, b) for a, b in pairwise(complete.values())])
    max_length = np.bincount(segment).max()
    message = f"its longest unbroken run has {max_length} residues, fewer than --residues {n}"
    require(max_length >= n, message)
    starts = np.flatnonzero(segment[: len(segment) - n + 1] == segment[n - 1 :])
    if chains == 1:
        return Windows(coordinates, starts[:, None])
    chain = np.array([chain for chain, _, _ in complete])[starts]
    by_chain = [starts[chain == name] for name in dict.fromkeys(chain)]
    ca = torch.from_numpy(coordinates[:, names.index("CA")])
    pairs = [find_contact_pairs(ca, a, b, n) for a, b in combinations(by_chain, 2)]
    require(sum(map(len, pairs)), f"it has no two chains with windows of {n} residues in contact")
    return Windows(coordinates, np.concatenate(pairs))


def read_structures(path: Path, residues: int = 32, chains: int = 1) -> Data:
    """Read a multi-model file as an ensemble, and any other file or a directory as windows."""
    max_length = MAX_RESIDUES // chains
    message = f"--residues must be from 4 to the limit of {max_length}, got {residues}"
    require(4 <= residues <= max_length, message)
    entries = {}
    skipped = defaultdict(list)  # the files' names, by cause
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        try:
            require(STRUCTURE_FILE.search(file.name), "it is not a PDB or mmCIF file")
            models = read_models(file)
            require(len(models), "it has no atoms")
            if len(models) > 1 and file == path:
                hint = "give each copy its own chain ids in one model, or if frames, name it .pdb"
                is_assembly = re.search(r"(?i)\.pdb\d", file.name)
                require(not is_assembly, f"its models may be the copies of an assembly: {hint}")
                return from_ensemble(models)
            entries[file] = extract_windows(read_protein(models[0]), residues, chains)
        except (ValueError, OSError) as error:
            require(file != path, f"{file}: {error}")
            skipped[str(error)].append(file.name)
    atoms_per_residue = max((entry.coordinates.shape[1] for entry in entries.values()), default=0)
    coordinate_arrays: list[ndarray] = []
    starts = []
    for file, entry in entries.items():
        if entry.coordinates.shape[1] < atoms_per_residue:
            skipped["it has only CA atoms, and others have a whole backbone"].append(file.name)
        else:
            starts.append(entry.starts + sum(map(len, coordinate_arrays)))
            coordinate_arrays.append(entry.coordinates)
    for cause, names in skipped.items():
        log_message(f"skipped {format_items('file', names)}: {cause}")
    require(coordinate_arrays, f"{path} has no usable PDB or mmCIF file")
    coordinates = np.concatenate(coordinate_arrays)
    log_message(f"files: {len(starts)}, residues: {len(coordinates)}; kept only their backbones")
    file_index = np.repeat(np.arange(len(starts)), list(map(len, starts)))
    labels = create_backbone_labels(chains, residues, BACKBONE if atoms_per_residue > 1 else ["CA"])
    is_validation = select_validation(file_index)
    return WindowData(coordinates, is_validation, labels, np.concatenate(starts), residues)


# ---- writing structures --------------------------------------------------------------------------
# The topology comes from the labels and the training data's bonds, never from a sample's geometry.

AMINO_ACIDS = {
    "ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE",
    "LEU", "LYS", "MET", "PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL",
}  # fmt: skip
PDB_TEMPLATES = {
    "model": "MODEL     {:4}\n",
    "atom": "ATOM  {serial:5} {padded_name:4} {residue:>3}{chain:>2}{number:>4}{code:1}   "
    "{0:8.3f}{1:8.3f}{2:8.3f}  1.00  0.00{element:>12}\n",
    "segment end": "TER   \n",
    "model end": "ENDMDL\n",
    "bond": "CONECT{0[serial]:5}{1[serial]:5}\nCONECT{1[serial]:5}{0[serial]:5}\n",
    "end": "END\n",
}
CIF_ATOMS = """data_nanodiff
#
loop_
_atom_site.group_PDB
_atom_site.id
_atom_site.label_asym_id
_atom_site.label_seq_id
_atom_site.label_comp_id
_atom_site.label_atom_id
_atom_site.auth_asym_id
_atom_site.auth_seq_id
_atom_site.pdbx_PDB_ins_code
_atom_site.label_entity_id
_atom_site.type_symbol
_atom_site.label_alt_id
_atom_site.Cartn_x
_atom_site.Cartn_y
_atom_site.Cartn_z
_atom_site.occupancy
_atom_site.B_iso_or_equiv
_atom_site.pdbx_PDB_model_num"""
CIF_BONDS = """
#
loop_
_struct_conn.id
_struct_conn.conn_type_id
_struct_conn.ptnr1_label_asym_id
_struct_conn.ptnr1_label_seq_id
_struct_conn.ptnr1_label_comp_id
_struct_conn.ptnr1_label_atom_id
_struct_conn.ptnr1_auth_asym_id
_struct_conn.ptnr1_auth_seq_id
_struct_conn.pdbx_ptnr1_PDB_ins_code
_struct_conn.ptnr2_label_asym_id
_struct_conn.ptnr2_label_seq_id
_struct_conn.ptnr2_label_comp_id
_struct_conn.ptnr2_label_atom_id
_struct_conn.ptnr2_auth_asym_id
_struct_conn.ptnr2_auth_seq_id
_struct_conn.pdbx_ptnr2_PDB_ins_code"""
CIF_TEMPLATES = {
    "start": CIF_ATOMS,
    "atom": "\nATOM {3}{serial:04} {atom_id} {segment} {element} . {0:.3f} {1:.3f} {2:.3f} 1 0 {3}",
    "bonds": CIF_BONDS,
    "bond": "\n{0[serial]}-{1[serial]} {kind} {0[atom_id]} {1[atom_id]}",
    "end": "\n#\n",
}


def get_atom_records(transform: MoleculeTransform) -> Iterator[Kwargs]:
    """Yield each atom's fields for the templates. A segment is a run of bonded residues."""
    topology = transform.topology
    first, second = topology.residue[topology.bonds].T
    continuations = second[second == first + 1]
    segments = np.cumsum([index not in continuations for index in range(len(topology.trace_index))])
    has_insertion_codes = any(label.number[-1].isalpha() for label in transform.labels)
    for atom, (chain, label, residue, name, element) in enumerate(transform.labels):
        index = int(topology.residue[atom])
        number = label.rstrip(ascii_letters)
        code = label.removeprefix(number)
        asym = chain  # mmCIF's segment id. OpenMM expects the chain id, unless the chain has gaps
        if segments[-1] > topology.counts[0]:
            asym = segments[index]
        # MDTraj finds a bond's atoms only if mmCIF's two residue numbers are equal.
        sequence_id = index + 1 if has_insertion_codes else number
        yield dict(
            serial=atom + 1,
            index=index,
            segment=segments[index],
            chain=chain,
            number=number,
            code=code,
            residue=residue,
            name=name,
            element=element.upper(),
            # The element ends in column 14.
            padded_name=f"{name:>{min(len(name) + 2 - len(element), 4)}}",
            atom_id=f'"{asym}" {sequence_id} "{residue}" "{name}" "{chain}" {number} {code or "?"}',
        )


def is_bond_implied(a: Kwargs, b: Kwargs) -> bool:
    """Return whether a parser infers this bond from the residue and atom names alone."""
    standard = {a["residue"], b["residue"]} <= AMINO_ACIDS
    peptide = (a["name"], b["name"]) == ("C", "N") and b["index"] == a["index"] + 1
    return standard and (a["index"] == b["index"] or peptide)


def write_structures(
    file: TextIO, x: ndarray, transform: MoleculeTransform, templates: dict[str, str]
) -> None:
    templates = defaultdict(str, templates)
    records = list(get_atom_records(transform))
    if templates["model"]:  # PDB has fixed columns
        widths = {len(templates["atom"].format(0, 0, 0, **record)) for record in records}
        message = "a chain id, a residue's name or its number is too long for PDB: use .cif"
        require(widths == {79}, message)
    file.write(templates["start"])
    for model, positions in enumerate(x, 1):
        file.write(templates["model"].format(model))
        atoms = zip(records, positions.tolist())
        for _, segment in groupby(atoms, lambda atom: atom[0]["segment"]):
            for record, xyz in segment:
                file.write(templates["atom"].format(*xyz, model, **record))
            file.write(templates["segment end"])
        file.write(templates["model end"])
    bonds = ""
    for i, j in transform.topology.bonds:
        if not is_bond_implied(records[i], records[j]):
            kind = "disulf" if records[i]["name"] == records[j]["name"] == "SG" else "covale"
            bonds += templates["bond"].format(records[i], records[j], kind=kind)
    if bonds:
        file.write(templates["bonds"] + bonds)
    file.write(templates["end"])


WRITERS["structures"] = {
    ".pdb": partial(write_structures, templates=PDB_TEMPLATES),
    ".cif": partial(write_structures, templates=CIF_TEMPLATES),
}


# ---- data sources --------------------------------------------------------------------------------

type Source = FilePath | ndarray | Tensor
TOY_DATASETS = "circles", "moons", "spiral"
BUILT_IN_DATASETS = *TOY_DATASETS, "polymer", "chains"
READER_OPTIONS = "columns", "residues", "chains"  # the options that affect how data is read


def is_table(source: Source) -> bool:
    if not isinstance(source, FilePath):
        return hasattr(source, "to_csv") and hasattr(source, "columns")
    path = Path(source)
    is_array = path.suffix.lower() in (".npy", ".npz")
    return not (
        source in BUILT_IN_DATASETS or is_array or path.is_dir() or STRUCTURE_FILE.search(path.name)
    )


def read_data(source: Source, columns: Strings = (), **window_options: int) -> Data:
    """Read a built-in name, a path, an array or a DataFrame. Windows take `residues`, `chains`."""
    require(is_table(source) or not columns, "--columns applies only to tables")
    if isinstance(source, FilePath):
        data = read_source(source, columns, window_options)
    elif isinstance(source, Tensor):
        if source.is_floating_point():
            source = upcast(source)  # numpy has no bfloat16
        data = from_points_or_frames(source.numpy(force=True))
    elif is_table(source):
        data = read_dataframe(source, columns)
    else:
        data = from_points_or_frames(source)
    message = "--residues and --chains apply only to a directory or a single-model structure file"
    require(isinstance(data, WindowData) or not window_options, message)
    return data


def read_source(source: FilePath, columns: Strings, window_options: dict[str, int]) -> Data:
    if source == "chains":
        return generate_helix_bundles()
    if source == "polymer":
        return read_array(download_polymer())
    if source in TOY_DATASETS:
        return from_array(toy_points(str(source)))
    path = Path(source)
    require(source and path.exists(), f"{source} is not a file, nor {', '.join(BUILT_IN_DATASETS)}")
    hint = f'convert it, as with mdtraj.load("run{path.suffix}", top="start.pdb").save("run.pdb")'
    is_trajectory = path.suffix.lower() in (".xtc", ".trr", ".dcd", ".nc", ".ncdf")
    require(not is_trajectory, f"{path} is a binary trajectory: {hint}")
    if is_table(source):
        return read_table(path, columns)
    if path.is_dir() or STRUCTURE_FILE.search(path.name):
        return read_structures(path, **window_options)
    return read_array(path)


def resolve_source_path(source: object, directory: Path = Path()) -> str:
    """Return a source as Model.source stores it."""
    if not isinstance(source, FilePath):
        return ""
    if source in ("", *BUILT_IN_DATASETS):
        return str(source)
    return str((directory / source).resolve())


def reload_data(model: Model, source: Source) -> Data:
    """Read a source with the model's reader options, and verify that it is the model's data."""
    if isinstance(source, FilePath) and source not in BUILT_IN_DATASETS:
        cause = f"the model's data, {source or 'an array'}, is absent"
        require(os.path.exists(source), f"{cause}: give it as --data")
    elif isinstance(source, str) and source == model.source:
        return read_data(source)  # generated data differs in its last bits between machines
    settings = {name: getattr(model.config, name) for name in READER_OPTIONS}
    options = {name: value for name, value in settings.items() if value != OPTIONS[name].default}
    names = model.transform.labels
    if is_table(source) and model.transform.kind == "points" and len(set(names)) == len(names) > 0:
        options["columns"] = names  # even columns that the current reader would drop
    message = "the data has changed since training, or this version reads its rows differently"
    with wrap_errors(f"{message}: $error", ValueError):
        data = read_data(source, **options)
    if type(data) is AtomData and data.kind == model.transform.kind:  # select the model's atoms
        model_atoms = {label._replace(element="") for label in model.transform.labels}
        data.x = data.x[:, [label._replace(element="") in model_atoms for label in data.labels]]
        data.labels = model.transform.labels
    require(data.compute_fingerprint() == model.fingerprint, message)
    return data


def check_not_data(name: FilePath | None, model: Model) -> None:
    """Refuse to overwrite the model's data, by content: a copied model has a stale source path."""
    if not name or not os.path.exists(name):
        return
    path = Path(name).resolve()
    sources = [path]
    if STRUCTURE_FILE.search(path.name):  # it may be one file of a directory
        sources += [parent for parent in path.parents if parent.name == Path(model.source).name]
    for source in sources:
        try:
            with redirect_stderr(io.StringIO()):
                reload_data(model, source)
        except (ValueError, ImportError):
            continue
        raise ValueError(f"cannot write {name}: it is the data")


def find_data(model: Model) -> Data | None:
    """Attach the training data to a loaded model, if it is still at its source path."""
    try:
        model.data = model.data or reload_data(model, model.source)
    except (ValueError, OSError, ImportError) as error:
        log_message(f"no comparisons with real examples, because {error}")
    return model.data


# ---- model files ---------------------------------------------------------------------------------

FORMAT_VERSION = 5


def write_model_file(model: Model, path: FilePath) -> None:
    """Save the model without any example, and with its data's path relative to the file."""
    source = model.source
    if os.path.isabs(source):
        source = os.path.basename(source)  # no relative path exists to another Windows drive
        with suppress(ValueError):
            source = os.path.relpath(model.source, resolve_output_path(path).parent)
        source = os.path.join(".", source)
    contents = {
        "nanodiff": FORMAT_VERSION,
        "config": asdict(model.config),
        "transform_type": type(model.transform).__name__,
        "transform": model.transform.to_dict(),
        "source": source,
        "fingerprint": model.fingerprint,
        "progress": vars(model.progress),
        "weights": get_parameters(model.method),
        "guide": model.guide and get_parameters(model.guide),
    }
    buffer = io.BytesIO()  # torch would hide the cause of a failed write
    torch.save(contents, buffer)
    with open_atomic(path) as file:
        file.buffer.write(buffer.getbuffer())


def save_model_safely(model: Model, path: FilePath) -> None:
    prepare_output_path(path, force=True, data=model.source)
    check_not_data(path, model)
    write_model_file(model, path)


def migrate_checkpoint(file: Kwargs) -> Kwargs:
    """Convert the contents of an older file to the current format, one version at a time."""
    version = file["nanodiff"]
    for migrate in [migrate_format_1, migrate_format_2, migrate_format_3][version - 1 :]:
        migrate(file)
    if version < 5:
        file = rename_keys(file)
        file["transform_type"] = RENAMED_IN_FORMAT_5[file["transform_type"]]
        file["config"].pop("screen", None)  # no row is excluded from training any more
        if file["config"]["sampler"] == "euler":  # it ignored eta
            file["config"]["eta"] = 0.0
    return file


def migrate_format_1(file: Kwargs) -> None:
    """Convert format 1 to format 2, and keep the examples that it stored."""
    kind, x, is_validation, labels = file["data"]
    data_type = {"points": PointData, "conformations": BeadData, "structures": AtomData}[kind]
    if kind == "structures":
        labels = [AtomLabel(*label) for label in labels]
    file["data"] = data_type(x.numpy(), is_validation.numpy(), labels)
    file["guide"] = None
    config = file["config"]
    config.update(shard=config["batch"], modal=True, guidance=1.0, pair_layers=0, repulsion=False)
    del config["epochs"], config["sigmas"]

    # It stored parameters and statistics together, and the optimizer's moments as a list.
    summaries = {}
    parameters = {}
    for key, value in file["method"].items():
        name = key.split(".")[-1]
        if name in ("weight", "bias", "position", "falloff"):
            if config["network"] == "plain":
                key = key.replace("mlp.", "")
            parameters[key] = value
        elif key != "net.embed.omega":
            summaries[name] = value
    if "s2" in summaries:
        summaries["deviations"] = summaries.pop("s2").sqrt()
        summaries["sigmas"][2].log_()  # from the median to P_mean
    progress = {name: file[name] for name in ("step", "seconds", "average", "history")}
    progress["moments"] = dict(zip(parameters, file["moments"]))

    file["source"] = resolve_source_path(file["source"].replace("an array", ""))
    file.update(kind=kind, summaries=summaries, progress=progress, weights=parameters)
    file["space"] = dict(shape=tuple(x.shape[1:]), dtype=x.numpy().dtype.name, labels=labels)
    migrate_transform_1(file, x)


def migrate_transform_1(file: Kwargs, x: Tensor) -> None:
    transform = file["space"]
    if file["kind"] == "points":  # standardized, with a sinh tail beyond 8 stds
        tail = torch.arange(0, 20, 0.04).double()
        scores = torch.cat([-8 - tail.flip(0), 8 + tail])[:, None] * (file["scale"] > 0)
        clipped = scores.clamp(-8, 8)
        values = file["shift"] + file["scale"] * (clipped + (scores - clipped).sinh())
        transform["quantiles"] = torch.linspace(0, 1, len(scores))
        transform.update(values=values, scores=scores, decimals=[None] * x.shape[1])
        return
    transform.update(zip(("residue", "chain", "bonds"), file["top"]))
    transform.update(scale=float(file["scale"]), pose=file["config"]["pose"])
    file["summaries"]["radii"] = torch.stack(compute_rg(x).aminmax())
    rows = np.random.default_rng(0).choice(len(x), min(256, len(x)), replace=False)
    examples = (centre(x[sorted(rows)]) / file["scale"]).float()
    # Format 1 took a rigid structure's chirality from examples[0].
    if ((examples.mT @ examples[0]).det() > 0).all():
        file["unsaved_fold"] = examples[0]
        file["summaries"]["fold"] = find_rigid_structure(examples)


def migrate_format_2(file: Kwargs) -> None:
    """Format 2 stored all statistics in one dictionary."""
    summaries = file["summaries"]
    transform = file["space"]
    transform["kind"] = file["kind"]

    def select_summaries(*names: str) -> TensorDict:
        return {name: summaries[name] for name in names if name in summaries}

    if file["kind"] == "points":
        transform["omega"] = summaries.get("omega")
        ranks, values, scores = map(transform.pop, ("quantiles", "values", "scores"))
        transform["knots"] = [torch.stack([ranks, *column]) for column in zip(values.T, scores.T)]
    else:
        transform["topology"] = tuple(map(transform.pop, ("chain", "residue", "bonds")))
        transform["springs"] = select_summaries("near", "rest", "slack")
        transform["unit"] = float(summaries.get("unit", 1))
        for name in "radii", "fold", "contact", "stereocentres":
            transform[name] = summaries.get(name)
    file["modes"] = select_summaries("deviations", "to_modes", "from_modes", "V")
    file["sigmas"] = [float(sigma) for sigma in summaries.get("sigmas", ())]
    file["config"].update(sigmas=(), smooth=True, stereo=False, torsions=False)
    for moments in file["progress"]["moments"].values():
        del moments[2:]  # a step count


def migrate_format_3(file: Kwargs) -> None:
    """Format 3 stored the PCA and the noise levels outside the transform."""
    file["config"].update(crowd=math.inf, guidances=(), given=())
    transform = file["space"]
    transform.update(modes=file["modes"], sigmas=file["sigmas"])
    if transform["kind"] == "points":
        file["space type"] = "Points"
        transform.update(unit=0.4, related={}, slopes=torch.zeros(*transform["shape"], 0))
    else:
        file["space type"] = "Molecules"
        transform["unsaved_fold"] = file.get("unsaved_fold")


RENAMED_IN_FORMAT_5 = {
    # Top-level keys, and the class names of the transforms
    "space": "transform",
    "space type": "transform_type",
    "Points": "PointTransform",
    "Molecules": "MoleculeTransform",
    "Folds": "FoldTransform",
    # Fields of Config and TrainingProgress
    "modal": "use_pca",
    "smooth": "use_quantile_map",
    "stereo": "correct_chirality",
    "torsions": "torsion_forces",
    "crowd": "max_neighbors",
    "guidances": "guidance_candidates",
    "given": "override_names",
    "shard": "shard_size",
    "average": "mean_losses",
    # Fields of the transforms
    "unit": "length_scale",
    "modes": "pca",
    "related": "dependent_knots",
    "slopes": "coefficients",
    "topology": "topology_tensors",
    "radii": "rg_range",
    "fold": "mean_structure",
    "unsaved_fold": "unsaved_structure",
    "contact": "contact_distances",
    "stereocentres": "stereocenters",
    # Arguments of PCAPreconditioner and SpringForces
    "deviations": "std",
    "to_modes": "to_components",
    "from_modes": "from_components",
    "near": "neighbor_index",
    "rest": "rest_length",
    "slack": "variance",
    # Components of parameter paths
    "position": "residue_embedding",
    "time": "time_projection",
    "pairs": "pair_layers",
    "turns": "torsion_layers",
    "read": "input_projection",
    "merge": "attention_output",
    "up": "mlp_up",
    "down": "mlp_down",
    "falloff": "log_distance_decay",
}


def rename_keys(contents: dict) -> dict:
    """Apply RENAMED_IN_FORMAT_5 to each dot-separated part of each key, recursively."""
    renamed = {}
    for key, value in contents.items():
        if isinstance(key, str):
            key = ".".join(RENAMED_IN_FORMAT_5.get(part, part) for part in key.split("."))
        if isinstance(value, dict):
            value = rename_keys(value)
        renamed[key] = value
    return renamed


def require_same_keys(actual: dict, expected: dict, noun: str) -> None:
    """Raise ValueError unless the keys are equal. A default would silently give wrong samples."""
    for name in [*expected, *actual]:
        require(name in actual, f"it lacks the {noun} {name}")
        require(name in expected, f"it has the unknown {noun} {name}")


def from_fields[T: (Config, DataTransform, TrainingProgress)](
    record_type: type[T], values: Kwargs
) -> T:
    require_same_keys(values, {f.name: f for f in fields(record_type)}, "field")
    return record_type(**values)


def load_parameters(method: nn.Module, saved: TensorDict) -> None:
    parameters = get_parameters(method)
    require_same_keys(saved, parameters, "parameter")
    for name, p in parameters.items():
        require(saved[name].shape == p.shape, f"its parameter {name} has the wrong shape")
        p.copy_(saved[name])


def from_checkpoint(file: Kwargs) -> Model:
    """Create the model from the contents of a file in the current format."""
    config = from_fields(Config, file["config"])
    transform = from_fields(TRANSFORMS[file["transform_type"]], file["transform"])
    progress = from_fields(TrainingProgress, file["progress"])
    data = file.get("data")  # only format 1 stored it
    model = Model(config, transform, file["fingerprint"], file["source"], data, progress=progress)
    load_parameters(model.method, file["weights"])
    if progress.step > 0:
        require_same_keys(progress.moments, file["weights"], "optimizer state for")
        if config.guidance != 1 or config.guidance_candidates:
            assert isinstance(model.method, Diffusion)
            model.guide = copy.deepcopy(model.method)
            load_parameters(model.guide, file["guide"] or {})
    return model


def get_checkpoint_path(path: FilePath) -> Path:
    return Path(f"{Path(path).resolve()}.part")


@reset_torch_modes()
def load(path: FilePath, data: Source | None = None) -> Model:
    """Load a model onto the CPU.

    Args:
        path: A model file. If it does not exist yet, its run's checkpoint is loaded.
        data: The training data, for `evaluate` and `plot`, if it has moved or was an array.

    Returns:
        The Model, ready to sample.
    """
    if not Path(path).exists() and get_checkpoint_path(path).exists():
        path = get_checkpoint_path(path)
    require(Path(path).is_file(), f"there is no model file {path}")
    is_safe = torch.__version__ >= "2.10"  # compared as a version, not as text
    require(is_safe, f"safe loading needs torch 2.10 or later, got {torch.__version__}")
    with (
        wrap_errors(f"{path} is damaged or is not a nanodiff model"),
        warnings.catch_warnings(action="ignore"),  # about foreign pickles
    ):
        with zipfile.ZipFile(path) as archive:
            require(not archive.testzip(), "a checksum fails")  # torch does not verify them
        contents = io.BytesIO(Path(path).read_bytes())  # torch infers a format from a file name
        file = torch.load(contents, map_location="cpu", weights_only=True)
        version = int(file["nanodiff"])
    message = f"{path} has format {version}, newer than {FORMAT_VERSION}: update nanodiff"
    require(version <= FORMAT_VERSION, message)
    with (
        wrap_errors(f"{path} is damaged: $error"),
        wrap_errors("it lacks the field $error", KeyError),
    ):
        model = from_checkpoint(migrate_checkpoint(file))
    model.source = resolve_source_path(model.source, Path(path).resolve().parent)
    model.path = str(path)
    if data is not None:
        model.data = reload_data(model, data)
    return model


# ---- interruptible training runs -----------------------------------------------------------------


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Keep other runs from writing this file. The OS releases the lock if the process dies."""
    from filelock import FileLock  # a dependency of torch

    lock = FileLock(f"{path}.nanodiff-lock")
    message = f"another run is writing {path}: stop it, or choose another --out"
    with suppress(NotImplementedError, OSError), wrap_errors(message, TimeoutError):
        lock.acquire(timeout=0)  # proceed without a lock if the file system has none
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows, only releasing the lock can remove it
            os.unlink(lock.lock_file)
        lock.release()


def is_absent_or_unfinished(path: FilePath) -> bool:
    """Return whether `path` does not exist, or holds an interrupted run."""
    with suppress(ValueError):
        model = load(path)
        return model.progress.step < model.config.steps
    return not os.path.exists(path)


def fit_and_save(model: Model, out: Path | None) -> None:
    """Train with checkpoints in OUT.part. An unfinished run never replaces a finished OUT."""
    signals: list[int] = []
    is_save_due = create_interval_timer(10)
    _, world_size = get_rank_and_world_size()

    def save_and_poll_signals() -> bool:
        """Save if it is due, and return whether any process has received a signal."""
        if out and is_save_due():
            write_model_file(model, get_checkpoint_path(out))
        signal_count = create_zeros((), model.method) + len(signals)
        if world_size > 1:
            distributed.all_reduce(signal_count)
        return bool(signal_count)

    with ExitStack() as cleanup:
        with suppress(ValueError):  # only the main thread may handle signals
            for signal_number in signal.SIGINT, signal.SIGTERM:  # deferred to the end of a step
                previous_handler = signal.signal(signal_number, lambda *_: signals.append(1))
                cleanup.callback(signal.signal, signal_number, previous_handler)
        fit(model, save_and_poll_signals)
        finished = model.progress.step == model.config.steps
        if out:
            write_model_file(model, get_checkpoint_path(out))
            if finished or is_absent_or_unfinished(out):
                get_checkpoint_path(out).replace(out)
    if signals or not finished:
        raise KeyboardInterrupt(f"Continue with: train --resume --out {out}" if out else "")


def resume_run(source: Source | None, out: Path, options: Kwargs) -> Model:
    """Load the run that was writing `out`, and reload its data."""
    checkpoint = get_checkpoint_path(out)
    model = load(checkpoint if checkpoint.exists() else out)
    if source is None:
        source = model.source
    model.data = reload_data(model, source)
    model.source = resolve_source_path(source)
    # Drop the fields that are never saved.
    model.transform = replace(model.transform, **model.transform.to_dict())
    config = model.config
    steps = max(config.steps, options.get("steps", 0))
    requested = model.data.resolve_overrides(options)
    extended = replace(config, steps=steps)
    changed = [name for name, value in requested.items() if value != getattr(extended, name)]
    require(not changed, f"--resume cannot change {', '.join(changed)}; only steps may increase")
    if "steps" in config.override_names and 4 * config.steps <= steps:
        overrides = {
            name: getattr(config, name) for name in config.override_names if name != "steps"
        }
        if config.steps < model.data.create_config(overrides).steps:
            log_message(f"restarting, because the defaults were chosen for {config.steps} steps")
            restarted = new_model(model.data, overrides | {"steps": steps})
            restarted.source = model.source
            return restarted
    config.steps = steps
    if model.progress.step == config.steps:
        log_message(f"{out} has already finished: a larger --steps trains it further")
    return model


def log_method(model: Model) -> None:
    """Log the method, its network, its noise levels and its sampler."""
    config = model.config
    method = model.method
    size = f"{sum(p.numel() for p in method.parameters()):,} parameters"
    size += f", width {config.width}, depth {config.depth}"
    if isinstance(method, VAE):
        return log_message(f"vae ({size})")
    sigmas = method.get_sigmas(config.sampler_steps)
    log_message(
        f"{config.method} ({type(method).__name__}) with {type(method.net).__name__} ({size})\n"
        f"sigma from {sigmas[0]:.3g} to {sigmas[-2]:.3g}, sampled in {config.sampler_steps}"
        f" {config.sampler} steps at eta {config.eta:g}"
    )
    if isinstance(method, Multiscale):
        eps = seeded(method, Seeded(0)).noise(torch.zeros(256, *model.transform.shape))
        expected = compute_level_variances(method.levels, method.weights)
        for level, a, b in zip(LEVELS, expected, method.levels.compute_mean_squares(eps).mean(0)):
            log_message(f"{level:8}noise variance {a:z.3f} expected, {b:.3f} measured")


def start_run(source: Source | None, options: Kwargs) -> Model:
    """Read the data, log a description of it, and create the model."""
    if source is None:
        raise ValueError("give --data, such as --data circles or --data table.csv")
    data = read_data(source, **{name: options[name] for name in READER_OPTIONS if name in options})
    split = f"{data.is_validation.sum()} for validation"
    log_message(f"preparing {len(data.is_validation)} {data.kind} of shape {data.shape}, {split}")
    model = new_model(data, options)
    model.source = resolve_source_path(source)
    return model


@reset_torch_modes(gradients=True)
def train(
    data: Source | None,
    out: FilePath | None = None,
    resume: bool = False,
    device: str = "cpu",
    **overrides: object,
) -> Model:
    """Train a model.

    Args:
        data: An array (n, d) or (n, beads, 2 or 3), a DataFrame, a path or a built-in name.
        out: The model file to write. Checkpoints are saved during training.
        resume: Continue the run that was writing `out`. `data` may then be None.
        device: The torch device to train on.
        overrides: The options of `train --help`, such as steps=200 or method="ddpm".

    Returns:
        The trained Model, on the CPU.
    """
    options = parse_options(overrides)
    require(out or not resume, "to resume, give the model file as `out`")
    rank, world_size = get_rank_and_world_size()
    # Under torchrun, only one process writes.
    path = resolve_output_path(out) if out and rank == 0 else None
    with ExitStack() as cleanup:
        if path:
            prepare_output_path(path, force=True, data=data)
            cleanup.enter_context(lock_output(path))
            has_checkpoint = get_checkpoint_path(path).exists()
            hint = "add --resume, delete it, or choose another --out"
            require(resume or not has_checkpoint, f"{path}.part is an interrupted run: {hint}")
        model = resume_run(data, Path(out), options) if resume and out else start_run(data, options)
        log_method(model)
        if world_size > 1:
            with wrap_errors(f"the device {device!r} is not available"):
                device = f"{torch.device(device).type}:{distributed.get_node_local_rank()}"
            distributed.init_process_group(distributed.get_default_backend_for_device(device))
            cleanup.callback(distributed.destroy_process_group)
        with use_device(model, device):
            fit_and_save(model, path)
    return model


# ==== 6. Evaluation ===============================================================================
# This part compares samples with real examples, by metrics (`evaluate`), in plots (`plot`) and on a
# web page. A `singledispatch` function treats the data as rows, unless an implementation is
# registered for the type of its transform.

import json
from functools import singledispatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# ---- two-sample metrics --------------------------------------------------------------------------


def compute_fraction(mask: Tensor) -> float:
    return float(mask.float().mean())


def compute_w1(a: Tensor, b: Tensor, min_std: float = 1e-30) -> float:
    """Return the mean Wasserstein-1 distance between columns of a and b, in units of b's std."""
    quantiles = torch.linspace(0.001, 0.999, 500)
    generated, reference = (v.msort()[(quantiles * len(v)).long()] for v in (a, b))
    std = b.std(0, correction=0).clamp_min(0.01 * b.abs().mean(0) + min_std)  # for constant columns
    return float(((generated - reference).abs().mean(0) / std).mean())


def compute_minor_axis_w1(examples: ndarray, real: ndarray) -> float:
    """Return the W1 distance along the real rows' smallest principal axis, without the map."""
    a, b = (torch.from_numpy(rows).double().flatten(1) for rows in (examples, real))
    std, mean = torch.std_mean(b, 0)
    varies = std > 0
    a, b = (((rows - mean) / std)[:, varies] for rows in (a, b))
    axis = torch.linalg.eigh(b.T @ b).eigenvectors[:, :1]
    return compute_w1(a @ axis, b @ axis, min_std=0.01)  # an exact relation has std 0


def compute_nn_accuracy(a: Tensor, b: Tensor) -> float:
    """Return how often a row's nearest neighbor is in its own set. 0.5 is ideal at equal sizes."""
    both = torch.cat([a, b]).double()
    d = torch.cdist(both, both).fill_diagonal_(math.inf)
    nearest = (d <= d.amin(1, keepdim=True) + 1e-6).float()  # ties split the vote
    in_a = torch.arange(len(both)) < len(a)
    return compute_fraction((nearest * (in_a[:, None] == in_a)).sum(1) / nearest.sum(1))


def compute_min_coverage(x: Tensor, real: Tensor) -> float:
    """Return the minimum, over 12 regions, of the fraction of x over the fraction of `real`."""
    centers = [0]
    for _ in range(11):  # farthest-point sampling, so that a rare cluster gets its own region
        distance = torch.cdist(real, real[centers]).amin(1)
        centers.append(int(distance.argmax()))
    regions = (torch.cdist(v, real[centers]).argmin(1) for v in (x, real))
    generated, reference = (region.bincount(minlength=12) for region in regions)
    # A region that expects under five samples may be empty by chance.
    min_count = max(10, 5 * len(real) / len(x))
    is_counted = reference >= min(min_count, int(reference.max()))
    return float((generated / reference)[is_counted].min()) * len(real) / len(x)


def compute_novelty_metrics(
    x: Tensor, train_x: Tensor, validation_x: Tensor, is_validation_in_train: bool
) -> Metrics:
    """Compare the distance from x to the nearest training example with the validation set's.

    If the validation examples are among the training examples, skip each one's match with itself.
    """
    generated = torch.cdist(subsample_rows(x, 1000).double(), train_x.double()).amin(1)
    reference = torch.cdist(subsample_rows(validation_x, 1000).double(), train_x.double())
    validation_distance = reference.kthvalue(1 + is_validation_in_train).values
    # Where real rows repeat, samples may too: 0 / 0 becomes 1.
    tolerance = 0.01 * compute_fraction(validation_distance < 1e-6)
    return {
        "novelty": float((generated.mean() + tolerance) / (validation_distance.mean() + tolerance)),
        "strays": compute_fraction(generated > 1.5 * validation_distance.quantile(0.9) + tolerance),
    }


def compute_angle_histogram(*angles: Tensor) -> Tensor:
    """Return the normalized histogram of one angle, or of two jointly, in 20-degree bins."""
    rows = torch.stack(angles, -1).flatten(0, -2).rad2deg()
    return torch.histogramdd(rows, 18, range=[-180, 180] * len(angles)).hist / len(rows)


@singledispatch
def compute_features(transform: DataTransform, examples: ndarray) -> Tensor:
    """Return one row per example, such that Euclidean distance measures similarity."""
    return transform.normalize(examples).flatten(1)


@singledispatch
def compute_domain_metrics(
    transform: DataTransform, examples: ndarray, real: ndarray | None
) -> Metrics:
    """Return the metrics of this kind of data. If `real` is None, only the reference-free ones."""
    if real is None:
        return {}
    directions = Seeded(0).randn(math.prod(transform.shape), 64)
    a, b = (compute_features(transform, rows) @ directions for rows in (examples, real))
    metrics = {"sliced_w1": compute_w1(a, b)}
    if len(real) >= 10 * len(directions):  # with fewer rows, small components appear by chance
        metrics["narrow_w1"] = compute_minor_axis_w1(examples, real)
    return metrics


# ---- molecule metrics ----------------------------------------------------------------------------


@compute_features.register
def compute_molecule_features(transform: MoleculeTransform, examples: ndarray) -> Tensor:
    """Return the trace's distances and the torsions, with equal weight for each group."""
    x = transform.normalize(examples)
    parts = [compute_distances(x[:, subsample_rows(transform.topology.trace_index, 48)]).flatten(1)]
    if x.shape[2] == 3:
        angles = compute_torsions(x[:, transform.topology.find_torsions()])
        parts += [angles.cos(), angles.sin()]
    return torch.cat([part / math.sqrt(part.shape[1]) for part in parts], 1)


@compute_features.register
def compute_fold_features(transform: FoldTransform, examples: ndarray) -> Tensor:
    """Return the superposed positions, whose distance is the RMSD."""
    return transform.normalize(examples).flatten(1) / math.sqrt(transform.shape[0])


def compute_geometry(transform: MoleculeTransform, examples: ndarray) -> TensorDict:
    """Return each molecule's distances and angles by name, omitting empty entries."""
    topology = transform.topology
    x = torch.from_numpy(examples) / transform.scale  # so that tiny units are not mistaken for 0
    i, j = topology.edge_index
    bond = x[:, j] - x[:, i]
    first_bond, second_bond = (i[:, None] == i).triu(1).nonzero().T  # two bonds from one atom
    cosine = F.cosine_similarity(bond[:, first_bond], bond[:, second_bond], -1)
    trace = x[:, topology.trace_index]
    chain = topology.trace_chain
    geometry = {
        "rg": transform.scale * compute_rg(x),
        "bond": transform.scale * compute_norm(bond),
        "angle": cosine.clamp(-1, 1).acos().rad2deg(),
        "ends": transform.scale * compute_norm(trace[:, 0] - trace[:, chain == 0][:, -1]),
    }
    if x.shape[2] == 3:
        torsion_indices = topology.find_torsions()
        geometry["torsion"] = compute_torsions(x[:, torsion_indices])
        runs = (chain[:-3] == chain[3:]).nonzero() + torch.arange(4)
        geometry["trace_torsion"] = compute_torsions(trace[:, runs])
    if transform.labels:  # C, N, CA, C give phi. Psi ends at the next N, which is opposite the O
        names = [label.name for label in transform.labels]
        about_n_ca = [
            tuple(names[n : c + 2]) == BACKBONE for _, n, _, c in torsion_indices.tolist()
        ]
        phi = torsion_indices[about_n_ca]
        geometry["phi"] = compute_torsions(x[:, phi])
        geometry["psi"] = compute_torsions(x[:, phi[:, 1:2] + torch.arange(4)]) % math.tau - math.pi
    return {name: values for name, values in geometry.items() if values.numel()}


def detect_clashes(transform: MoleculeTransform, x: Tensor) -> Tensor:
    """Mask the molecules with overlapping atoms: by 0.4 A in distant backbone, otherwise 0.8."""
    topology = transform.topology
    backbone = torch.tensor([label.name in BACKBONE for label in transform.labels])
    distant = (topology.residue[:, None] - topology.residue).abs() > 1
    distant |= topology.chain[:, None] != topology.chain
    overlap = torch.where(backbone[:, None] & backbone & distant, 0.4, 0.8)
    min_distance = compute_contact_distances(transform.labels, topology) - overlap
    return torch.stack([(compute_distances(example) < min_distance).any() for example in x])


def compute_level_ratios(
    transform: MoleculeTransform, x: Tensor, real: ndarray, name: str
) -> Metrics:
    """Return the RMS of normalized x over the data's, at each level that the data has."""
    generated = transform.topology.compute_mean_squares(x).mean(0)
    reference = transform.topology.compute_mean_squares(transform.normalize(real)).mean(0)
    by_level = zip(LEVELS, generated, reference)
    return {f"{level}_{name}": math.sqrt(a / b) for level, a, b in by_level if b > 1e-8}


@compute_domain_metrics.register
def compute_molecule_metrics(
    transform: MoleculeTransform, examples: ndarray, real: ndarray | None
) -> Metrics:
    generated = compute_geometry(transform, examples)
    metrics = {}
    if real is not None:
        metrics = compare_geometry(generated, compute_geometry(transform, real))
    if "trace_torsion" in generated:
        metrics["right_handed"] = compute_fraction(generated["trace_torsion"] > 0)
    if transform.labels:
        metrics |= compute_atom_metrics(transform, examples, real)
    return metrics


def compare_geometry(generated: TensorDict, reference: TensorDict) -> Metrics:
    """Compare the lengths and angles of two sets of molecules."""
    metrics = {}
    for name in "rg", "bond", "angle", "ends", "torsion":
        if name in reference:
            metrics[f"{name}_w1"] = compute_w1(generated[name].flatten(), reference[name].flatten())
    tolerance = 0.001 * reference["rg"].mean()  # for molecules of constant size
    rg_std, reference_std = (
        geometry["rg"].std(correction=0) + tolerance for geometry in (generated, reference)
    )
    metrics["rg_spread"] = float(rg_std / reference_std)
    if "bond" in reference:
        lengths = reference["bond"].mean(0)
        errors, reference_errors = (
            (geometry["bond"] - lengths).abs().mean(0) for geometry in (generated, reference)
        )
        metrics["bond_error"] = float(errors.mean())
        metrics["worst_bond"] = float((errors / (reference_errors + 0.01 * lengths.mean())).max())
    if "phi" in reference:
        maps = [
            compute_angle_histogram(geometry["phi"], geometry["psi"])
            for geometry in (generated, reference)
        ]
        metrics["rama_js"] = compute_js_divergence(*maps)
    if "torsion" in reference:
        by_bond = zip(generated["torsion"].T, reference["torsion"].T)
        divergences = [
            compute_js_divergence(compute_angle_histogram(a), compute_angle_histogram(b))
            for a, b in by_bond
        ]
        metrics["worst_torsion"] = max(divergences)
    return metrics


def compute_atom_metrics(
    transform: MoleculeTransform, examples: ndarray, real: ndarray | None
) -> Metrics:
    x = torch.from_numpy(examples)
    metrics = {"clash_free": compute_fraction(~detect_clashes(transform, x))}
    chain = transform.topology.trace_chain
    if chain.any():
        contacts = compute_distances(x[:, transform.topology.trace_index]) < 8
        interchain_contacts = contacts & (chain[:, None] < chain)
        metrics["in_contact"] = compute_fraction(interchain_contacts.sum((1, 2)) >= 5)
    if real is None:
        return metrics
    centers = find_stereocenters(torch.from_numpy(real), transform.topology)
    if len(centers):
        metrics["stereo_right"] = compute_fraction((compute_signed_volumes(x, centers) > 0).all(1))
    return metrics | compute_level_ratios(transform, transform.normalize(examples), real, "spread")


# ---- evaluation ----------------------------------------------------------------------------------


def split_groups(x: ndarray | Tensor, size: int) -> list:
    """Return up to 16 full groups of `size` rows, or x itself if it is smaller."""
    size = min(size, len(x))
    return [x[i * size : (i + 1) * size] for i in range(min(len(x) // size, 16))]


def compare_samples(
    transform: DataTransform, x: ndarray, data: Data, train_examples: ndarray, size: int
) -> Kwargs:
    """Measure the fidelity, coverage and novelty of the samples x.

    Sets are compared at equal sizes of at most `size`, so a larger x is split into groups.
    """
    generated = compute_features(transform, x)
    reference = compute_features(transform, train_examples)
    validation_examples = reference[: min(size, 1000)]  # a substitute, if there is no such split
    if data.is_validation.any():
        validation_examples = compute_features(transform, data.draw_examples(1000, validation=True))
    accuracies = [
        compute_nn_accuracy(part, validation_examples[: len(part)])
        for part in split_groups(generated, len(validation_examples))
    ]
    rows = [
        compute_domain_metrics(transform, part, train_examples[:size])
        for part in split_groups(x, size)
    ]
    return {
        "nn_accuracy": np.mean(accuracies),
        **{name: np.mean([row[name] for row in rows]) for name in rows[0]},
        "least_covered": compute_min_coverage(generated, reference),
        **compute_novelty_metrics(
            generated, reference, validation_examples, not data.is_validation.any()
        ),
    }


def compute_level_movement(model: Model, real: ndarray) -> Metrics:
    """For structures, return how far the denoised estimate moves during sampling, by level."""
    transform = model.transform
    method = seeded(model.method, Seeded(0))
    if (
        not isinstance(transform, MoleculeTransform)
        or not transform.labels
        or isinstance(method, VAE)
    ):
        return {}
    (sigma, start), *_, (_, end) = model.sample_trajectory(
        min(8, model.block_size), method.rng, model.config
    )
    return compute_level_ratios(
        transform, end - model.build_denoiser(method, model.config)(start, sigma), real, "moved"
    )


def count_network_calls(config: Config) -> int:
    if config.method == "vae":
        return 1
    if config.sampler == "heun":
        return 2 * config.sampler_steps - 1
    return config.sampler_steps


@reset_torch_modes()
def evaluate(model: Model, n: int | None = None) -> Kwargs:
    """Return the metrics of n samples, with those of as many real examples under "real"."""
    transform = model.transform
    start = time.perf_counter()
    x = model.sample(n or 4 * model.block_size)
    cost = {
        "samples": len(x),
        "network_calls": count_network_calls(model.config),
        "samples_per_second": round(len(x) / (time.perf_counter() - start)),
        "weights": sum(p.numel() for p in model.method.parameters()),
        "steps": model.progress.step,
        "train_seconds": model.progress.seconds,
    }
    data = find_data(model)
    if not data:
        return {**compute_domain_metrics(transform, x, None), **cost, "real": {}}
    train_examples = data.draw_examples(10_000)
    half = max(2, len(train_examples) // 2)
    size = min(half, len(x))
    metrics = compare_samples(transform, x, data, train_examples, size)
    metrics |= compute_level_movement(model, train_examples)
    # The baseline of a perfect model: the last real examples against the first half.
    real = compare_samples(transform, train_examples[-size:], data, train_examples[:half], size)
    if data.is_validation.any():
        examples = data.draw_examples(model.block_size, validation=True)
        validation_x = transform.normalize(examples, Seeded(0))
        losses = compute_losses(seeded(model.method, Seeded(0)), validation_x)
        metrics["held_out_loss"] = float(losses["loss"])
    return {**metrics, **cost, "real": real}


def format_metrics_table(results: dict[str, Kwargs]) -> str:
    """Format one column per model, after one for its real data unless that is already shown."""
    columns: list[Kwargs] = []  # each has its heading under the key ""
    for name, metrics in results.items():
        real = {"": "real data"} | metrics["real"]
        if metrics["real"] and real not in columns:
            columns.append(real)
        columns.append({"": name} | metrics)
    column_width = 2 + max(10, *map(len, results))
    lines = []
    for key in dict.fromkeys(k for column in columns for k in column if k != "real"):
        values = [column.get(key, "") for column in columns]
        cells = [f"{value:.3f}" if isinstance(value, float) else str(value) for value in values]
        lines.append(key.ljust(18) + "".join(cell.rjust(column_width) for cell in cells))
    return "\n".join(lines)


SUMMARY_METRICS = {  # the minimum sample count of each metric, and its description
    "nn_accuracy": (200, "0.5 is indistinguishable from the data, and 1 is separable"),
    "novelty": (16, "1 is ideal, 0 is memorization, and far above 1 is unlike the data"),
    "bond_error": (1, "mean bond length error; it should be as low as the data's"),
    "clash_free": (32, "fraction without overlapping atoms; it should match the data's"),
}


def generate_warnings(model: Model, metrics: Kwargs) -> Iterator[str]:
    """Yield a warning for each clear defect of the model, with a hint."""
    real = metrics["real"]
    hint = f"Try more --steps than {model.config.steps}"
    losses = [row["loss"] for row in model.progress.history]
    if max(losses) > 3 * max(losses[0], 1):
        cause = f"The loss diverged to {max(losses):.3g}"
        yield f"{cause}. Try a lower --lr, or a larger --batch."
    if metrics["samples"] < 16:
        return
    if metrics["strays"] > real["strays"] + 0.15:
        yield f"{metrics['strays']:.0%} of the samples are far from every example. {hint}."
    if "rg_w1" in real and (metrics["rg_spread"] < 0.5 or metrics["rg_w1"] > real["rg_w1"] + 1):
        yield f"The samples miss the data's range of radii, so a state may be missing. {hint}."
    if "worst_bond" in real and metrics["worst_bond"] > real["worst_bond"] + 1.3:
        if isinstance(model.transform, FoldTransform):
            hint = "If the fold has a disordered tail, remove it"
        yield f"Some bond lengths vary too much. {hint}."


def format_summary(model: Model) -> str:
    """Format the few metrics that show whether training worked, from a small batch of samples."""
    config = model.config
    # A third of the cost of training
    max_count = math.ceil(config.steps * config.batch / count_network_calls(config))
    n = max(model.block_size // 2, min(max_count, 64))
    metrics = evaluate(model, n)
    lines = [f"From {n} samples, with the values of real data in parentheses:"]
    for name, (min_count, description) in SUMMARY_METRICS.items():
        if name in metrics and n >= min_count:
            lines.append(
                f"{name:12} {metrics[name]:.3f} ({metrics['real'][name]:.3f})  {description}"
            )
    lines += [f"WARNING: {warning}" for warning in generate_warnings(model, metrics)]
    return "\n".join(lines)


# ---- plots ---------------------------------------------------------------------------------------


def render_density_text(xy: ndarray) -> str:
    """Render the densest cells of 2-D points as 24 lines of text, two cells per character."""
    counts, _, _ = np.histogram2d(-xy[:, 1], xy[:, 0], 48)
    dense = counts >= np.quantile(counts[counts > 0], 0.55)  # blank elsewhere, so that gaps show
    pairs = dense[::2] + 2 * dense[1::2]
    return "\n".join("".join(" ▀▄█"[k] for k in row).rstrip() for row in pairs)


class Animation(NamedTuple):
    """Both processes, as (frames, points, 2) in [-1, 1]^2, from the highest noise level to 0."""

    forward: Tensor
    reverse: Tensor
    axes: Strings = ("", "")  # the labels of x and y
    sigma: Sequence[float] = ()
    chain: Tensor = torch.zeros(0)  # for molecules, of each point
    bonds: Tensor = torch.zeros(0)  # (E, 2), the points to connect


@singledispatch
def get_plot_count(transform: DataTransform, rows: int) -> int:
    """Return the examples per panel. An animation stores every state, so wide tables get fewer."""
    return min(rows, 12_000, 2**18 // math.prod(transform.shape))


@get_plot_count.register
def get_molecule_plot_count(transform: MoleculeTransform, rows: int) -> int:
    return 9


def compute_plot_limits(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's plot range, which keeps outliers from compressing the other values."""
    low, high = rows.quantile(rows.new_tensor([0.05, 0.95]), 0)
    width = torch.where(high > low, high - low, math.inf)
    return low - width, high + width


@singledispatch
def project_states(
    transform: DataTransform, states: Tensor, signal_scale: Tensor, examples: ndarray
) -> Animation:
    """Project states (2 processes, frames, examples, ...), times `signal_scale`, onto a plane."""
    x = torch.from_numpy(transform.denormalize(states))
    x[0, -1] = torch.from_numpy(examples)  # the quantile map may have moved their extremes
    clipped = x[0, -1].clamp(*compute_plot_limits(x[0, -1]))  # sets the axis limits
    std, mean = torch.std_mean(clipped, 0)  # exact for a constant column
    x, clipped = (((rows - mean) / std.clamp_min(1e-30)).float() for rows in (x, clipped))
    # The quantile map would give noise the data's range and skew, so fade it in as sigma falls.
    xy = states.lerp(x.clamp(-1e6, 1e6), signal_scale**4)
    axes = get_column_names(transform)
    if len(axes) > 2:
        directions = compute_principal_axes(clipped)[:, :2]
        xy = xy @ directions
        clipped = clipped @ directions
        axes = [describe_axis(direction, axes) for direction in directions.T]
    if len(axes) == 1:
        jitter = Seeded(0, 1).randn(*xy.shape[2:])  # block 0 is the noise of the states
        xy = torch.cat([xy, jitter.expand_as(xy)], -1)
        clipped = torch.cat([clipped, jitter], -1)
        axes.append("random jitter")
    forward, reverse = (0.87 * xy / clipped.abs().quantile(0.995)).clamp(-9, 9)  # the frame is +-1
    return Animation(forward, reverse, axes)


def describe_axis(direction: Tensor, names: Strings) -> str:
    """Name up to three columns with the largest loadings, as in "mostly +0.7 mass -0.6 age"."""
    loadings, indices = direction.abs().topk(3)
    terms = [f"{direction[j]:+.1f} {names[j]}" for j in indices[loadings > loadings[0] / 2]]
    return "mostly " + " ".join(terms)


@project_states.register
def project_molecules(
    transform: MoleculeTransform, states: Tensor, signal_scale: Tensor, examples: ndarray
) -> Animation:
    """Project the traces of nine molecules, each into its own cell of a 3 x 3 grid."""
    topology = transform.topology
    aligned = centre(states) @ compute_principal_axes(states[:, -1:])
    traces = aligned[..., topology.trace_index, :2]
    xy = (traces / (1.1 * traces[:, -1].abs().max())).clamp(-1, 1)
    cells = torch.tensor([[[x, y]] for y in (2, 0, -2) for x in (-2, 0, 2)])
    forward, reverse = ((xy + cells) / 3).flatten(2, 3)
    bonds = topology.residue[topology.bonds].unique(dim=0)
    bonds = torch.cat([bonds + k * len(topology.trace_index) for k in range(9)])
    return Animation(forward, reverse, chain=topology.trace_chain.repeat(9), bonds=bonds)


def create_animation(model: Model, seed: int = 0) -> Animation:
    """Animate the forward and reverse processes. If model.data is None, add noise to samples."""
    transform = model.transform
    rng = Seeded(seed)
    n = get_plot_count(transform, 12_000)
    if model.source in TOY_DATASETS:  # 2,000 points are too few to show the shape, so generate more
        examples = toy_points(model.source, n)
    elif model.data:
        n = get_plot_count(transform, len(model.data.train_indices))
        examples = model.data.draw_examples(n, seed=seed)
    else:
        examples = model.sample(n, seed + 1)
    with open_thread_pool(1):
        sigmas, states = zip(*model.sample_trajectory(n, rng, model.config))
    reverse = torch.stack(states)
    clean = transform.normalize(np.resize(examples, reverse.shape[1:]))  # repeats if under nine
    sigma = per_example(torch.tensor(sigmas), reverse)
    forward = clean[None]  # a VAE's only frame
    if isinstance(model.method, Diffusion):  # one eps for all frames, so that points move smoothly
        forward = clean + sigma * seeded(model.method, rng).noise(clean)
    signal_scale = (1 + (sigma / clean.std()) ** 2).rsqrt()  # keeps noisy frames in view
    frames = signal_scale * torch.stack([forward, reverse])
    return project_states(transform, frames, signal_scale, examples)._replace(sigma=sigmas)


def draw_frame(ax: Axes, animation: Animation, xy: Tensor, title: str) -> None:
    """Draw one frame of an animation."""
    alpha = 0.4 if len(xy) > 1000 else 0.8  # translucent points show density
    ax.plot(*xy.T, "k.", ms=19 / len(xy) ** 0.25, mew=0, alpha=alpha)
    for chain in animation.chain.unique():
        ends = xy[animation.bonds[animation.chain[animation.bonds[:, 0]] == chain]]
        lines = F.pad(ends, (0, 0, 0, 1), value=math.nan)  # NaN separates the line segments
        ax.plot(*lines.flatten(0, 1).T)  # in the next color
    ax.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect=1, title=title)


type Panel = Callable[[Axes], None]


def draw_scatter(animation: Animation, xy: Tensor, title: str, ax: Axes) -> None:
    draw_frame(ax, animation, xy, title)
    ax.set_xlabel(animation.axes[0], parse_math=False)
    ax.set_ylabel(animation.axes[1], parse_math=False)


def draw_losses(progress: TrainingProgress, ax: Axes) -> None:
    steps = [row["step"] for row in progress.history]
    for key in progress.mean_losses:
        ax.plot(steps, [row[key] for row in progress.history], label=key)
    ax.set_xlabel("step")
    ax.legend()


def compute_bin_edges(x: ndarray) -> ndarray:
    """Return about 30 bins. Each spans equally many steps of a rounded column, against aliasing."""
    distinct = np.unique(x).astype(float)
    if len(distinct) == 1:
        return distinct + [-0.5, 0.5]
    step = np.quantile(np.diff(distinct), 0.25, method="lower")
    width = step * math.ceil(np.ptp(distinct) / 30 / step)
    return np.arange(distinct[0] - step / 2, distinct[-1] + width, width)


def draw_histograms(name: str, examples_by_source: TensorDict, ax: Axes) -> None:
    """Draw one histogram per source. Outliers are counted in the end bins."""
    x = torch.cat([*examples_by_source.values()])
    low, high = compute_plot_limits(subsample_rows(x, 100_000))
    values = [column.clamp(low, high).numpy() for column in examples_by_source.values()]
    edges = compute_bin_edges(np.concatenate(values))
    ax.hist(values, edges.tolist(), density=True, histtype="step", label=list(examples_by_source))
    if x.min() < low or x.max() > high:
        name += f"\nend bins reach {x.min():.4g} and {x.max():.4g}"
    ax.set_xlabel(name, parse_math=False)
    ax.set_yticks([])
    ax.legend()


def draw_ramachandran(name: str, geometry: TensorDict, ax: Axes) -> None:
    density = compute_angle_histogram(geometry["phi"], geometry["psi"]).numpy()
    ax.imshow(density.T**0.5, "Blues", origin="lower", extent=(-180, 180, -180, 180))
    ax.set(title=f"Ramachandran, {name}", xlabel="φ (°)", ylabel="ψ (°)")


def draw_latents(vae: VAE, x: Tensor, ax: Axes) -> None:
    z, _ = vae.encode(x)
    ax.scatter(z[:, 0], z[:, -1], 4, compute_rg(x))
    ax.set_title("latent space, colored by radius of gyration")


def draw_levels(levels: Metrics, ax: Axes) -> None:
    ax.barh(list(levels), list(levels.values()))
    ax.set_xlabel("relative to the data's RMS")


@singledispatch
def create_domain_panels(
    transform: DataTransform, model: Model, examples_by_source: dict[str, ndarray]
) -> list[Panel]:
    """Return the panels of this kind of data: a histogram for each of the first 15 columns."""
    panels: list[Panel] = []
    for j, name in enumerate(get_column_names(transform)[:15]):
        columns = {source: torch.from_numpy(x[:, j]) for source, x in examples_by_source.items()}
        panels.append(partial(draw_histograms, name, columns))
    return panels


@create_domain_panels.register(MoleculeTransform)
def create_geometry_panels(
    transform: MoleculeTransform, model: Model, examples_by_source: dict[str, ndarray]
) -> list[Panel]:
    panels: list[Panel] = []
    x = transform.normalize(examples_by_source["samples"])
    if isinstance(model.method, VAE):
        panels.append(partial(draw_latents, model.method, x))
    elif model.data and transform.labels:
        real = examples_by_source["data"]
        levels = compute_level_ratios(transform, x, real, "spread")
        levels |= compute_level_movement(model, real)
        panels.append(partial(draw_levels, levels))
    geometry = {source: compute_geometry(transform, x) for source, x in examples_by_source.items()}
    titles = {"rg": "radius of gyration", "bond": "bond length", "angle": "bond angle (°)"}
    for key, title in titles.items():
        if key in geometry["samples"]:
            values = {source: geometry[source][key].flatten() for source in examples_by_source}
            panels.append(partial(draw_histograms, title, values))
    if "phi" in geometry["samples"]:
        panels += [
            partial(draw_ramachandran, source, geometry[source]) for source in examples_by_source
        ]
    return panels


def plot_model(model: Model, figure: SubFigure) -> int:
    """Draw rows of three panels, and below them frames of both processes. Return the row count."""
    animation = create_animation(model)
    panels: list[Panel] = [
        partial(draw_scatter, animation, animation.reverse[-1], "samples"),
        partial(draw_losses, model.progress),
    ]
    examples_by_source = {"samples": model.sample(2 * model.block_size)}
    if model.data:
        panels.insert(0, partial(draw_scatter, animation, animation.forward[-1], "data"))
        examples_by_source["data"] = model.data.draw_examples(4000)
    panels += create_domain_panels(model.transform, model, examples_by_source)
    row_count = math.ceil(len(panels) / 3)
    upper, lower = figure.subfigures(2, height_ratios=[row_count, 1.3], squeeze=False).flat
    for index, panel in enumerate(panels, 1):
        panel(upper.add_subplot(row_count, 3, index))

    frame_indices = np.linspace(0, len(animation.sigma) - 1, 5).astype(int)
    for name, strip in zip(("forward", "reverse"), lower.subplots(2, 5)):
        frame_indices = frame_indices[::-1]  # from data to noise, and then back
        for ax, frame in zip(strip, frame_indices):
            draw_frame(
                ax, animation, getattr(animation, name)[frame], f"σ = {animation.sigma[frame]:.2g}"
            )
        strip[0].set_ylabel(name)
    lower.set_visible(len(animation.sigma) > 1)
    return row_count


def create_figure(models: Sequence[Model], width: float, height: float) -> tuple[Figure, list]:
    """Create a figure with a titled subfigure for each model."""
    from matplotlib.figure import Figure

    figure = Figure((width * len(models), height), dpi=160, layout="constrained")
    (parts,) = figure.subfigures(1, len(models), squeeze=False)
    for part, model in zip(parts, models):
        find_data(model)
        part.suptitle(f"{model}  {Path(model.path).name}", parse_math=False)
    return figure, parts


@reset_torch_modes()
def plot(*models: Model) -> Figure:
    """Return a matplotlib figure of the models side by side."""
    figure, parts = create_figure(models, 10, 10)
    row_count = max(map(plot_model, models, parts))
    figure.set_figheight(4.2 + 3 * row_count)
    return figure


def save_gif(models: Sequence[Model], out: str) -> None:
    """Write the models' reverse processes side by side, as a .gif."""
    from matplotlib.animation import PillowWriter

    figure, parts = create_figure(models, 3.6, 4)
    animations = [(part.subplots(), create_animation(model)) for part, model in zip(parts, models)]
    writer = PillowWriter(fps=10)
    with writer.saving(figure, out, dpi=150):
        for progress in np.linspace(0, 1.5, 36).clip(max=1):  # hold the last frame
            for ax, animation in animations:
                frame = round(progress * (len(animation.sigma) - 1))
                ax.clear()
                draw_frame(
                    ax, animation, animation.reverse[frame], f"σ = {animation.sigma[frame]:.2g}"
                )
            writer.grab_frame()


# ---- the demo ------------------------------------------------------------------------------------

DEMO_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>nanodiff</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<style>
  body { font: 16px system-ui; max-width: 60em; margin: .5em auto; padding: 0 1em }
  p { margin: .5em 0; overflow-wrap: anywhere }
  div { display: flex; gap: .5em }
  button { padding: .5em; min-width: 5em }
  input, figure { flex: 1; min-width: 0; margin: 0; text-align: center }
  canvas { width: 100%; max-width: max(9em, 100vh - 15em); border: 1px solid #ccc }
  @media (max-aspect-ratio: 3/4) {  /* portrait screens: stack the panels */
    #panels { display: block }
    canvas { max-width: calc(50vh - 7em) }
  }
</style>
<p><b>nanodiff</b> turns noise into samples. <span id="model"></span></p>
<div>
  <button id="generate">Generate</button>
  <button id="pause" hidden>Pause</button>
  <input id="step" type="range" value="0" aria-label="Step" hidden>
</div>
<p id="statusText" role="status"></p>
<div id="panels">
  <figure><p id="dataCaption">Data</p><canvas id="real" width="900" height="900"></canvas></figure>
  <figure><p>New samples</p><canvas id="generated" width="900" height="900"></canvas></figure>
</div>
<p><span id="legend"></span>
<span id="explanation" hidden>The forward process adds noise to the examples. The model has learned
to remove it step by step: the reverse process starts from pure noise and ends in new samples.
</span> <span id="hint"></span></p>
<script>
const INITIAL_TIMEOUT_MS = 20000;
let animation, isPlaying = false, isLoading = false, timeoutMs = INITIAL_TIMEOUT_MS;

// The server sends flat arrays, in thousandths.
function decodePairs(values) {
  const getPair = (_, i) => [values[2 * i] / 1000, values[2 * i + 1] / 1000];
  return Array.from({length: values.length / 2}, getPair);
}

function getFramePoints(trajectory, frame) {
  const size = trajectory.length / animation.sigma.length;
  return decodePairs(trajectory.slice(frame * size, (frame + 1) * size));
}

function drawLine(context, from, to, color) {
  context.strokeStyle = color;
  context.beginPath();
  context.moveTo(...from);
  context.lineTo(...to);
  context.stroke();
}

function drawFrame(canvas, points) {
  const context = canvas.getContext("2d");
  const size = 42 / points.length ** 0.25;
  const fillColor = points.length > 1000 ? "#0006" : "#000d";  // translucency shows density
  const getHue = i => 210 + 137 * animation.chain[i] / 1000;
  const getColor = i => animation.chain.length ? `hsl(${getHue(i)} 65% 42%)` : fillColor;
  const pixels = points.map(([x, y]) => [450 * (1 + x), 450 * (1 - y)]);
  context.clearRect(0, 0, 900, 900);
  context.lineWidth = 3;
  pixels.forEach(([x, y], i) => {
    context.fillStyle = getColor(i);
    context.fillRect(x - size / 2, y - size / 2, size, size);
  });
  if (!points.length || !animation.chain.length) return;
  for (const [i, j] of decodePairs(animation.bonds)) {
    drawLine(context, pixels[i], pixels[j], getColor(i));
  }
  for (const border of [300, 600]) {
    drawLine(context, [border, 0], [border, 900], "#ccc");
    drawLine(context, [0, border], [900, border], "#ccc");
  }
}

// Labels come with each response, since the server may have restarted with another model.
function updateLabels() {
  const kind = animation.sigma.length > 1 ? "a diffusion model" : "a variational autoencoder";
  model.textContent = `This is ${kind}: ${animation.model}.`;
  dataCaption.textContent = animation.data ? "Real data" : "Other samples";
  legend.textContent = animation.chain.length
    ? "Each cell holds one molecule, with a color for each chain."
    : `Each point is one row. x axis: ${animation.axes[0]}. y axis: ${animation.axes[1]}.`;
  hint.textContent = animation.data
    ? "A good model's samples look like the data without copying it."
    : "To see the training data instead of other samples, start the demo with --data.";
}

function setPlaying(enabled) {
  isPlaying = enabled;
  pause.textContent = enabled ? "Pause" : "Play";
}

// The slider's first half is the forward process, and its second half the reverse.
function render() {
  const steps = animation.sigma.length - 1;
  const isForward = step.value < steps;
  const frame = Math.abs(step.value - steps);
  drawFrame(real, getFramePoints(animation.forward, isForward ? frame : steps));
  drawFrame(generated, isForward ? [] : getFramePoints(animation.reverse, frame));
  const stepLabel = isForward ? `Forward: step ${step.value}` : `Reverse: step ${frame}`;
  const noise = `noise σ = ${animation.sigma[frame].toPrecision(3)}`;
  statusText.textContent = steps
    ? `${stepLabel} of ${steps}, ${noise}`
    : "A VAE takes a single step.";
  if (step.value === step.max) setPlaying(false);
}

function advanceFrame() {
  if (isPlaying) {
    step.value++;
    render();
  }
  setTimeout(advanceFrame, isPlaying ? 2500 / animation.sigma.length : 50);
}

generate.onclick = async () => {
  if (isLoading) return;
  isLoading = pause.disabled = step.disabled = true;
  setPlaying(false);
  statusText.textContent = "Sampling…";
  try {
    const startTime = Date.now();
    const seed = Math.floor(Math.random() * 1e9);
    const response = await fetch("/sample?seed=" + seed, {signal: AbortSignal.timeout(timeoutMs)});
    animation = await response.json();
    // A large model stays slow, so keep three times the duration of this request.
    timeoutMs = Math.max(INITIAL_TIMEOUT_MS, 3 * (Date.now() - startTime));
    updateLabels();
    step.max = 2 * (animation.sigma.length - 1);
    step.value = 0;
    pause.hidden = step.hidden = explanation.hidden = animation.sigma.length === 1;
    setPlaying(true);
    render();
  } catch (error) {
    const timedOut = error.name === "TimeoutError";  // a large model may simply be slow
    if (timedOut) timeoutMs *= 3;
    const hint = timedOut ? "Generate will wait longer." : "is nanodiff demo still running?";
    statusText.textContent = `No response: ${hint}`;
  }
  isLoading = pause.disabled = step.disabled = false;
};
pause.onclick = () => {
  if (step.value === step.max) step.value = 0;
  setPlaying(!isPlaying);
};
step.oninput = () => {
  setPlaying(false);
  render();
};
generate.click();
advanceFrame();
</script></html>"""


def create_demo_server(model: Model, port: int) -> ThreadingHTTPServer:
    """Serve the page and new samples on loopback. A request can choose only its seed."""
    metadata = dict(model=f"{model} ({model.path})", data=bool(find_data(model)))
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            seed = re.fullmatch(r"/sample\?seed=([0-9]{1,9})", self.path)
            if self.headers.get("Host", "").split(":")[0] not in ("127.0.0.1", "localhost"):
                return self.send_error(403)
            if not seed and self.path != "/":
                return self.send_error(404)
            body = DEMO_PAGE
            content_type = "text/html"
            if seed:
                with lock:
                    animation = create_animation(model, int(seed[1]))._asdict()
                # Tensors are sent flat and in thousandths, which JSON encodes seven times faster.
                body = json.dumps(
                    animation | metadata, default=lambda v: (1000 * v).int().ravel().tolist()
                )
                content_type = "application/json"
            with suppress(ConnectionError):  # the page was closed or reloaded
                self.send_response(200)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(body.encode())

    with wrap_errors(f"cannot serve on port {port} ($error): choose another --port"):
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)


# ==== 7. The command line =========================================================================
# Each command is a function run_NAME, whose docstring is its help text.

import argparse
import gc
from glob import glob

DATA_DEPENDENT_OPTIONS = {
    "method", "steps", "batch", "lr", "width", "depth", "columns", "network", "guidance", "pose",
    "pair_layers", "repulsion", "level_weights",
}  # fmt: skip
USAGE_EXAMPLES = """examples:
  python nanodiff.py train --data circles
  python nanodiff.py sample -n 1000 --out samples.csv
  python nanodiff.py demo"""


@contextmanager
def open_output(
    name: str | None, force: bool, *suffixes: str, data: object = None
) -> Iterator[TextIO]:
    """Open a command's output file, or stdout, and keep other runs from writing it meanwhile."""
    if name is None:
        yield sys.stdout
        return
    prepare_output_path(name, force, *suffixes, data=data)
    with lock_output(resolve_output_path(name)), open_atomic(name) as file:
        prepare_output_path(name, force)  # another run may have finished just before the lock
        yield file


def find_newest_run() -> str:
    """Return the most recently written model under runs/, or an empty string."""
    paths = glob("runs/*.pt") + glob("runs/*.pt.part")
    return max(paths, key=os.path.getmtime, default="").removesuffix(".part")


def open_model(path: str | None, data: str | None = None) -> Model:
    """Load the model at `path`, or else the newest."""
    path = path or find_newest_run()
    require(path, "there is no model under runs/: name one, or run train --data circles")
    model = load(path, data)
    model.path = path
    log_message(f"{path}: {model}, step {model.progress.step} of {model.config.steps}")
    return model


def run_train(data: str | None, out: str | None, force: bool, resume: bool, **options: Any) -> None:
    """Train a model, save it and print a summary."""
    if resume:
        out = (out or find_newest_run()).removesuffix(".part")
        require(out, "there is no run under runs/: name its file as --out")
    elif out and os.path.isfile(out) and not force:
        message = f"{out} is an interrupted run: add --resume, or --force"
        require(not is_absent_or_unfinished(out), message)
    run_number = next(i for i in count(1) if not glob(f"runs/{i:03}.*"))
    out = out or f"runs/{run_number:03}.pt"
    prepare_output_path(out, force or resume)
    model = train(data, out, resume, **options)
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        if model.transform.shape == (2,):
            x = model.sample(min(14_000, 100 * model.config.steps))  # a smoke test needs few
            print(f"Densest regions of the samples:\n{render_density_text(x)}")
        print(format_summary(model))
        print(f"The model is in {out}, and `eval` prints all its metrics.")


def run_sample(model: str | None, n: int, out: str | None, force: bool, **options: Any) -> None:
    """Generate samples, into a file or as a table or PDB text on stdout."""
    loaded = open_model(model)
    writers = WRITERS.get(loaded.transform.kind, TABLE_WRITERS)
    with open_output(out, force, *writers, ".npy", data=loaded.source) as file:
        check_not_data(out, loaded)
        suffix = Path(out or "").suffix.lower() or next(iter(writers))
        if suffix == ".pdb":
            require(n < 10_000, f"a PDB file holds 9999 models, got -n {n}: use .cif or .npy")
            writers[suffix](io.StringIO(), np.empty(0), loaded.transform)  # rejects long names
        x = loaded.sample(n, **options)
        if suffix == ".npy":
            np.save(file.buffer, x)
        else:
            writers[suffix](file, x, loaded.transform)
    log_message(f"wrote {n} samples to {out or 'stdout'}")


def run_eval(models: list[str], data: str | None, as_json: bool) -> None:
    """Compare models with each other and with real data."""
    loaded = [open_model(path, data) for path in models or [""]]
    results = {model.path: evaluate(model) for model in loaded}
    if as_json:
        rows = [{"model": path, **metrics} for path, metrics in results.items()]
        print(json.dumps(rows, indent=2))
    else:
        print(format_metrics_table(results))


def run_plot(models: list[str], data: str | None, out: str | None, force: bool) -> None:
    """Plot models side by side, or animate them in a .gif."""
    loaded = [open_model(path, data) for path in models or [""]]
    out = out or str(Path(loaded[0].path).with_suffix(".png"))
    with open_output(out, force, ".png", ".svg", ".pdf", ".gif") as file:
        if out.lower().endswith(".gif"):
            save_gif(loaded, file.name)
        else:
            plot(*loaded).savefig(file.name)
    print(f"wrote {out}")


def run_demo(model: str | None, data: str | None, port: int) -> None:
    """Animate a model's forward and reverse processes in the browser."""
    if not model and not find_newest_run():
        run_train(data or "circles", None, force=False, resume=False)
    with create_demo_server(open_model(model, data), port) as server:
        print(f"open http://127.0.0.1:{server.server_port}/ (Ctrl-C stops)", flush=True)
        server.serve_forever()


def describe_data(data: Data) -> Kwargs:
    if isinstance(data, MoleculeData):
        return dict(chains=data.topology.chain.bincount().tolist(), bonds=len(data.topology.bonds))
    report_isolated_values(data, data.draw_examples())
    x = data.x.astype(float)
    return dict(columns=data.labels, mean=x.mean(0).tolist(), std=x.std(0).tolist())


def run_inspect(data: str, as_json: bool, out: str | None, force: bool, **options: object) -> None:
    """Describe how the data is read, without training."""
    prepare_output_path(out, force, ".npy", data=data)
    dataset = read_data(data, **parse_options(options))
    n = len(dataset.is_validation)
    description = dict(
        kind=dataset.kind,
        examples=n,
        shape=dataset.shape,
        held_out=int(dataset.is_validation.sum()),
    )
    description |= describe_data(dataset)
    if out:
        require(n * math.prod(dataset.shape) <= MAX_OUTPUT_VALUES, "too many examples to save")
        with open_output(out, force, ".npy", data=data) as file:
            np.save(file.buffer, dataset[:])
    if as_json:
        print(json.dumps(description))
    else:
        for name, value in description.items():
            print(f"{name}: {value}")


class Parser(argparse.ArgumentParser):
    """An ArgumentParser whose errors are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; --help shows the usage")

    def add_config_options(self, *names: str) -> None:
        """Add options of Config, under their groups' headings."""
        get_group = cache(self.add_argument_group)
        for name in names:
            group, default, text, choices, _ = OPTIONS[name]
            kwargs: Kwargs = dict(type=type(default), choices=choices or None)
            if isinstance(default, bool):
                kwargs = dict(action=argparse.BooleanOptionalAction)
            if isinstance(default, tuple):
                kwargs = {}
                default = ",".join(map(str, default))
            if name in DATA_DEPENDENT_OPTIONS:
                default = "depends on the data"
            text += f" (default: {default})"
            get_group(group).add_argument(
                format_flag(name), default=argparse.SUPPRESS, help=text, **kwargs
            )


DATA_HELP = "circles, moons, spiral, polymer, chains; an array, table, PDB, mmCIF or directory"


def build_parser() -> Parser:
    root = Parser("nanodiff", description="Diffusion for points and molecules.")
    root.epilog = USAGE_EXAMPLES
    root.formatter_class = argparse.RawDescriptionHelpFormatter
    root.set_defaults(run=root.print_help)
    subparsers = root.add_subparsers(metavar="COMMAND")
    parsers = {}
    for run in run_train, run_sample, run_eval, run_plot, run_demo, run_inspect:
        name = run.__name__.removeprefix("run_")
        parsers[name] = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        parsers[name].set_defaults(run=run)

    def add(commands: str, flag: str, help: str, **kwargs: Any) -> None:
        for name in commands.split():
            parsers[name].add_argument(flag, help=help, **kwargs)

    add("train", "--data", DATA_HELP)
    add("train", "--out", "the model file (default: the next free name under runs/)")
    add("train", "--resume", "continue --out, or the newest under runs/", action="store_true")
    add("sample", "--out", ".npy, .csv, .tsv, .txt, .pdb or .cif (default: stdout)")
    add("sample", "-n", "the number of samples (default: 100)", type=int, default=100)
    add("sample", "--seed", "random seed (default: 0)", type=int, default=0)
    add("sample", "--sampler", "the algorithm (default: the model's own)", choices=SAMPLERS)
    add("sample", "--steps", "sampler steps (default: the model's own)", type=int)
    add("sample", "--eta", "noise added per step (default: depends on the sampler)", type=float)
    add("sample", "--rg", "guide molecules to this radius of gyration", type=float)
    add("plot", "--out", ".png, .svg, .pdf or .gif (default: .png, beside the model)")
    add("demo", "--port", "on 127.0.0.1 (default: 8000)", type=int, default=8000)
    add("inspect", "data", DATA_HELP)
    add("inspect", "--out", "also save the examples in this .npy file")
    add("sample demo", "model", "a model file (default: the newest under runs/)", nargs="?")
    add("eval plot", "models", "model files (default: the newest under runs/)", nargs="*")
    add("eval plot demo", "--data", "the training data, if it has moved or was an array")
    add("train sample plot inspect", "--force", "overwrite --out", action="store_true")
    add("eval inspect", "--json", "print JSON", action="store_true", dest="as_json")
    add("train sample", "--device", "cpu (the default), cuda or mps", default="cpu")
    parsers["train"].add_config_options(*OPTIONS)
    parsers["inspect"].add_config_options(*READER_OPTIONS)
    return root


def report_error(cause: str) -> int:
    """Print the cause on one line, from any rank, and return the exit status."""
    print("nanodiff:", *cause.split(), file=sys.stderr)
    return 2


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # like every file, whatever the locale
    try:
        arguments = vars(build_parser().parse_args(argv))
        arguments.pop("run")(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe, as | head does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        return report_error(f"missing dependency: pip install {str(error.name).split('.')[0]}")
    except (ValueError, OSError) as error:
        return report_error(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise
        return report_error("out of memory: lower --width, --batch or -n")
    except KeyboardInterrupt as interrupt:
        log_message(f"\ninterrupted. {interrupt}")
        return 130
    return 0


if __name__ == "__main__":
    gc.freeze()  # otherwise Python spends 0.3 s at exit collecting torch's objects
    sys.exit(main())
