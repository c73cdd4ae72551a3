"""Fast mode: evaluate the transformer at some steps, and extrapolate its velocity at the others.

The guided velocity is the conditional velocity plus a guidance term. The first is extrapolated linearly in sigma, and
the second in proportion to sigma. Each evaluation measures the error of the extrapolations since the previous one, and
its step corrects for that error.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from torch import Tensor

from poseadapter.pipeline.conditioning import Branch
from poseadapter.pipeline.denoising import Step, VelocityFunction
from poseadapter.pipeline.guidance import BranchPredictor, Phase, predict_guided_velocity

_MIN_PASS_COUNT = 5  # fewer degrade the layout
# Encoding and decoding, in function evaluations of SD3.5 Medium. Regions, a guide or a CNOCS map need more encoding.
_BASE_OVERHEAD, _CONTROL_OVERHEAD = 2, 4


class PassSchedule(NamedTuple):
    """The steps at which the transformer runs. It is independent of the image, so the cost is known in advance."""

    conditional: Sequence[int]  # the steps that evaluate the conditional branch
    guided: Sequence[int]  # those of them that also evaluate the other branches

    @classmethod
    def from_budget(cls, step_count: int, budget: float, is_guided: bool, boundaries: Iterable[int] = ()) -> Self:
        """Distribute `budget` function evaluations (NFE), with a pass at each of `boundaries` where possible."""
        # Ending guidance early moves the image away from the exact one. Only a sixth pass is worth that.
        guided_count = max(_MIN_PASS_COUNT - 1, min(int(budget) // 2, int(budget) - 6)) if is_guided else 0
        count = max(_MIN_PASS_COUNT, int(budget) - guided_count)
        if count >= step_count:
            return cls(range(step_count), range(step_count))
        # The early steps determine the layout, so their passes are closer. The last step or two need no pass.
        last = max(count - 1, step_count - 1 - round((step_count / count) ** 0.5))
        passes = [index + round((last - count + 1) * (index / (count - 1)) ** 1.15) for index in range(count)]
        fixed = 0
        for boundary in sorted(set(boundaries)):
            index = min(count - 2, max(fixed + 1, bisect_right(passes, boundary) - 1))
            if index > fixed and passes[fixed] + index - fixed <= boundary <= last - (count - 1 - index):
                before = _distribute_evenly(passes[fixed], boundary, index - fixed)
                passes[fixed:-1], fixed = before + _distribute_evenly(boundary, last, count - 1 - index), index
        return cls(passes, passes[:guided_count])

    @classmethod
    def from_costs(cls, costs: Sequence[float], speedup: float, is_guided: bool, boundaries: Sequence[int]) -> Self:
        """Return the densest schedule that reaches `speedup`, where one evaluation at each step has `costs`."""
        max_cost = ((1 + is_guided) * sum(costs) + _CONTROL_OVERHEAD) / speedup - _CONTROL_OVERHEAD
        for budget in range(math.ceil(max_cost), 0, -1):
            schedule = cls.from_budget(len(costs), budget, is_guided, boundaries)
            evaluated_steps = [*schedule.conditional, *(schedule.guided if is_guided else ())]
            if sum(costs[index] for index in evaluated_steps) <= max_cost:
                return schedule
        return cls.from_budget(len(costs), 0, is_guided, boundaries)

    @classmethod
    def from_late_release(cls, step_count: int, budget: float, is_guided: bool, release: int) -> Self:
        """Distribute `budget` for a constraint that ends at the late step `release`. Half of the passes follow it."""
        count = max(_MIN_PASS_COUNT, int(budget) // (1 + is_guided))
        late_count = min(count // 2, step_count - 1 - release)
        last, early_count = step_count - 1 - (step_count - 1 - release) // (2 * late_count), count - 1 - late_count
        # The guidance term changes quickly near pure noise. Extrapolating it far washes out the background.
        early = [round(release * (index / early_count) ** 1.75) for index in range(early_count)]
        passes = sorted({*early, *_distribute_evenly(release, last, late_count), last})
        return cls(passes, passes)


def _distribute_evenly(start: int, stop: int, count: int) -> list[int]:
    return [start + ((stop - start) * index + count // 2) // count for index in range(count)]


def plan_passes(predictor: BranchPredictor, steps: Sequence[Step], speedup: float) -> PassSchedule:
    """Plan passes that cost 1 / `speedup` of the stock pipeline's call, including encoding and decoding."""
    config, conditioning, images = predictor.config, predictor.conditioning, predictor.images
    is_guided = Branch.UNCONDITIONAL in conditioning.texts or config.layout_guidance_scale is not None
    has_regions = conditioning.layout.region_captions is not None
    overhead = _CONTROL_OVERHEAD if has_regions or images.constraints else _BASE_OVERHEAD
    budget = (1 + is_guided) * len(steps) / speedup - overhead
    boundaries = [*(math.ceil(len(steps) * bound) for bound in config.control_interval), images.guide_step_count]
    # A pass at a constraint's last step keeps the correction of the preceding steps out of the constrained area.
    releases = [
        sum(step.next_sigma >= constraint.min_sigma for step in steps) - (not constraint.covers_canvas)
        for constraint in images.constraints
    ]
    if (controlnet := predictor.controlnet) is not None:
        relative_cost = controlnet.model.config.num_layers / predictor.transformer.config.num_layers
        costs = [1 + relative_cost * (step.number < controlnet.step_count) for step in steps]
        return PassSchedule.from_costs(costs, speedup, is_guided, [*boundaries, *releases, controlnet.step_count])
    if late_releases := [release for release in releases if len(steps) / 2 < release < len(steps) - 2]:
        return PassSchedule.from_late_release(len(steps), budget, is_guided, late_releases[0])
    return PassSchedule.from_budget(len(steps), budget, is_guided, boundaries + releases)


class LinearExtrapolator:
    """Extrapolates a value linearly in sigma, from its last two evaluations."""

    def __init__(self) -> None:
        self.history: list[tuple[float, Tensor]] = []
        self.skipped_steps: list[tuple[float, float]] = []  # sigma and step size of each step since the last evaluation

    def extrapolate(self, sigma: float) -> Tensor:
        """Return the extrapolated value at `sigma`."""
        (older_sigma, older), (newer_sigma, newer) = self.history[0], self.history[-1]
        if older_sigma == newer_sigma:
            return newer
        return newer.lerp(older, (sigma - newer_sigma) / (older_sigma - newer_sigma))

    def advance(self, sigma: float, step_size: float, value: Tensor | None) -> Tensor:
        """Return the value for one step, given the evaluated `value` or None. `step_size` 0 disables correction."""
        if value is None:
            self.skipped_steps.append((sigma, step_size))
            return self.extrapolate(sigma)
        corrected = value
        if self.skipped_steps and step_size and sigma != (last_sigma := self.history[-1][0]):
            # The error is assumed to have grown linearly, from 0 at the last evaluation to its current value.
            weight = sum(size * (skipped - last_sigma) / (sigma - last_sigma) for skipped, size in self.skipped_steps)
            corrected = value + (value - self.extrapolate(sigma)) * (weight / step_size)
        self.history, self.skipped_steps = [*self.history[-1:], (sigma, value)], []
        return corrected


class ProportionalExtrapolator(LinearExtrapolator):
    """Extrapolates a value in proportion to sigma."""

    def extrapolate(self, sigma: float) -> Tensor:
        last_sigma, value = self.history[-1]
        return value * (sigma / last_sigma) if last_sigma else value


def extrapolate_velocity(
    predictor: BranchPredictor, schedule: PassSchedule, scheduler: SchedulerMixin
) -> VelocityFunction:
    """Return a guided velocity function that runs `predictor` only on `schedule`, and wherever its phase changes."""
    # Only Euler steps are corrected, since other solvers keep a history of velocities.
    is_euler = isinstance(scheduler, FlowMatchEulerDiscreteScheduler) and not scheduler.config.stochastic_sampling
    current_phase: Phase | None = None
    conditional_term, guidance_term = LinearExtrapolator(), ProportionalExtrapolator()

    def predict(x_t: Tensor, step: Step) -> Tensor:
        nonlocal current_phase, conditional_term, guidance_term
        phase, conditional, guidance = predictor.get_phase(step), None, None
        if is_new_phase := phase != current_phase:
            current_phase, conditional_term, guidance_term = phase, LinearExtrapolator(), ProportionalExtrapolator()
        if is_new_phase or step.number in schedule.guided:
            guided, conditional = (velocity.float() for velocity in predict_guided_velocity(predictor, x_t, step))
            guidance = guided - conditional
        elif step.number in schedule.conditional:
            conditional = predictor.predict(x_t, step, phase.branches[-1:])[phase.branches[-1]].float()
        step_size = (step.next_sigma - step.sigma) * is_euler
        velocity = conditional_term.advance(step.sigma, step_size, conditional)
        return velocity + guidance_term.advance(step.sigma, step_size, guidance)

    return predict
