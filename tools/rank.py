"""Ranks policies by fitted Q evaluation on the data that they were trained on, with no simulator.

    python tools/rank.py runs                      # every seed and kept checkpoint of every run under runs/
    python tools/rank.py runs/a runs/b out=ranking steps=50000

Use it to discard bad policies and make a shortlist. docs/deploying.md says how well it does, and where it fails.
"""

import io
import itertools
import math
import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from pydantic import BaseModel, Field, PositiveInt
from ranking.candidates import Candidate, find_candidates, shared_data
from ranking.experience import Experience
from ranking.fitting import RECORDS, Settings, fit, resamples
from reporting import tables
from reporting.figures import STYLE, picture
from reporting.output import is_option, replaceable, write
from reporting.runs import grouped
from tqdm import tqdm

from offline_rl.compute import devices, memory
from offline_rl.errors import DivergedError, InputError
from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into

SHOWN = 10  # rows of the printed table
FAR = 1.5  # times the median candidate's distance from the data's actions


class Options(BaseModel, use_attribute_docstrings=True, extra="forbid", allow_inf_nan=False):
    out: str = Field("ranking", min_length=1)
    """The folder for ranking.csv and ranking.png. Only what an earlier ranking wrote there is replaced."""
    kept: bool = True
    """Also rank the checkpoints that keep_interval kept."""
    script: list[str] = []
    """The paths of any forks that are not in this folder, or of scripts that were edited since."""
    dataset: str | None = None
    """Where the runs' data is now, if it has moved, or was given as arrays."""
    reward_key: str | None = None
    """As in training, where only bc.py has read the data."""
    dones_are: Literal["terminals", "timeouts", "both"] | None = None
    """The same."""
    discount: float | None = Field(None, ge=0, lt=1)
    """γ, for every candidate. Unset: the largest that any was trained with."""
    data_size: PositiveInt = 100_000
    """Use at most this many transitions, from episodes chosen at random. Each candidate must act in all of them."""
    members: int = Field(5, ge=2)
    """Fits for each candidate, each on a bootstrap of the episodes."""
    steps: int = Field(10_000, ge=RECORDS)
    """Updates of each fit. Raise it if the estimates have not settled."""
    hidden_dims: tuple[PositiveInt, ...] = (64, 64)
    """Of the network that is fitted."""
    batch_size: PositiveInt = 128
    """Transitions per update."""
    lr: float = Field(1e-3, gt=0)
    """AdamW's rate."""
    tau: float = Field(0.1, gt=0, le=1)
    """Rate at which the target follows. steps x tau should be several times 1 / (1 - discount)."""


class Estimate(NamedTuple):
    candidate: Candidate
    curves: np.ndarray  # (members, RECORDS), in the user's unit of reward
    action_distance: float

    @property
    def values(self) -> np.ndarray:
        """Each member's, over the last fifth of its fit."""
        return self.curves[:, -RECORDS // 5 :].mean(axis=1)

    @property
    def value(self) -> float:
        return float(self.values.mean())

    @property
    def std(self) -> float:
        return float(self.values.std(ddof=1))

    @property
    def drift(self) -> float:
        """From the fifth before that."""
        return self.value - float(self.curves[:, -2 * RECORDS // 5 : -RECORDS // 5].mean())


def group_size(experience: Experience, options: Options, n: int) -> int:
    """A CPU is fastest on what fits its cache, and an accelerator on all that fits its memory."""
    activations = 8 * options.members * max(options.batch_size, experience.draws * len(experience.starts))
    each = 4 * (2 * experience.draws * experience.problem.actions.size + activations * sum(options.hidden_dims))
    most = max(int(min(memory.free_on_host(), memory.device_limit()) / 4 // each), 1)
    return math.ceil(n / math.ceil(n / min(most, 2 if devices.on_cpu() else most)))


def estimate(candidates: list[Candidate], options: Options) -> tuple[list[Estimate], float, float]:
    """The estimates, best first; the data's own discounted return; and the discount."""
    run, trained_on = shared_data(candidates)
    for candidate in candidates:
        candidate.require_script(options.script)
    discount = max(x.config["discount"] for x in candidates) if options.discount is None else options.discount
    shared: dict = dict(discount=discount, frame_stack=max(x.config["frame_stack"] for x in candidates))
    shared |= options.model_dump(include={"data_size", "dataset", "reward_key", "dones_are"}, exclude_none=True)
    estimates, baselines = list[Estimate](), list[float]()
    with tqdm(total=len(candidates), unit="policy", delay=2) as bar:
        for chunk_length, peers in sorted(grouped(candidates, lambda x: x.chunk_length).items()):
            with redirect_stdout(io.StringIO()) if estimates else nullcontext():  # The data is described once.
                experience = Experience(run, trained_on, chunk_length, **shared)
            size = group_size(experience, options, len(peers))
            baselines = baselines or [baseline(experience, options, size)]
            for group in itertools.batched(peers, size, strict=False):
                behaviours = [behaviour_of(candidate, experience, options) for candidate in group]
                curves = fitted(experience, options, size, [x[:2] for x in behaviours])
                estimates += map(Estimate, group, curves, [x[2] for x in behaviours], strict=True)
                bar.update(len(group))
    return sorted(estimates, key=lambda x: -x.value), baselines[0], discount


def behaviour_of(
    candidate: Candidate, experience: Experience, options: Options
) -> tuple[np.ndarray, np.ndarray, float]:
    try:
        return experience.behaviour(candidate.policy(options.script))
    except DivergedError as error:
        raise DivergedError(f"{error} in {candidate.checkpoint}, seed {candidate.seed}. Leave it out.") from None


def fitted(experience: Experience, options: Options, size: int, actions: list[tuple], usable: Any = True) -> np.ndarray:
    """The curves of up to `size` policies. Fewer are repeated, so that the fit compiles once."""
    settings = Settings(*(getattr(options, name) for name in Settings._fields))
    after, first = (np.resize(x, (size, *x[0].shape)) for x in zip(*actions, strict=True))
    curves = fit(settings, experience.problem, resamples(experience.episodes, options.members, usable), after, first)
    return np.asarray(curves)[: len(actions)] / experience.scale.reward


def baseline(experience: Experience, options: Options, size: int) -> float:
    """The data's discounted return. A value has no time limit, so with cut episodes it is fitted like the others."""
    if experience.own_return is not None:
        return experience.own_return
    if not experience.goes_on.any():
        return math.nan
    curves = fitted(experience, options, size, [experience.own_behaviour()], experience.goes_on)
    return float(curves[..., -RECORDS // 5 :].mean())


def remarks(estimates: list[Estimate]) -> list[list[str]]:
    """Members share their data across candidates, so two candidates are compared member by member."""
    best, values = estimates[0], [x.value for x in estimates]
    usual_distance, found = np.median([x.action_distance for x in estimates]), []
    for x in estimates:
        gaps = best.values - x.values
        doubts = {
            "cannot be told from the first": x is not best and gaps.mean() <= 2 * gaps.std(ddof=1),
            "not settled": abs(x.drift) > max(x.std, 0.05 * np.ptp(values), 0.01 * abs(x.value)),
            "far from the data": x.action_distance > FAR * usual_distance,
        }
        found.append([doubt for doubt, applies in doubts.items() if applies])
    return found


def as_csv(estimates: list[Estimate]) -> bytes:
    rows: list[tuple] = [("run", "step", "seed", "value", "value_std", "action_distance", "drift", "remarks")]
    for x, notes in zip(estimates, remarks(estimates), strict=True):
        numbers = (float(f"{number:.6g}") for number in (x.value, x.std, x.action_distance, x.drift))
        rows.append((str(x.candidate.run), x.candidate.step, x.candidate.seed, *numbers, "; ".join(notes)))
    return tables.as_csv(rows).encode(errors="replace")


def label(x: Estimate) -> str:
    return f"{x.candidate.run}, step {x.candidate.step:,}, seed {x.candidate.seed}"


def as_png(estimates: list[Estimate], own_return: float) -> bytes:
    shown = estimates[:50][::-1]
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure((10, 1.3 + 0.2 * len(shown)), layout="constrained")
        values, distances = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
        values.errorbar([x.value for x in shown], range(len(shown)), xerr=[x.std for x in shown], fmt="o", markersize=4)
        values.axvline(own_return, color="0.4", linestyle="--", linewidth=1, label="the data's own return")
        values.set_yticks(range(len(shown)), [label(x)[-60:] for x in shown])
        values.set(xlabel="estimated discounted return ± spread", ylim=(-0.7, len(shown) - 0.3))
        distances.barh(range(len(shown)), [x.action_distance for x in shown], 0.6, color="0.7")
        distances.set_xlabel("action distance")
        figure.legend(loc="outside upper right")
        return picture("ranking", figure, ["png"], []).files["png"]


def summary(estimates: list[Estimate], own_return: float, discount: float) -> str:
    notes, lines = remarks(estimates), [f"{'value':>11} {'spread':>9} {'distance':>8}  policy"]
    for x, own in zip(estimates[:SHOWN], notes, strict=False):
        doubts = f"  ({'; '.join(own)})" if own else ""
        lines.append(f"{x.value:11.4g} {x.std:9.2g} {x.action_distance:8.2f}  {label(x)}{doubts}")
    if len(estimates) > SHOWN:
        lines.append(f"{'':31}... and {len(estimates) - SHOWN} more")
    lines.append(f"{own_return:11.4g} {'':18}  the data's own return, at γ = {discount:g}")
    if tied := sum("cannot be told from the first" in own for own in notes):
        lines.append(f"The first cannot be told apart from {tied} of the others. Keep them on your shortlist.")
    if moving := sum("not settled" in own for own in notes):
        lines.append(f"{moving} of the {len(estimates)} estimates have not settled. Raise steps.")
    if len({x.candidate.chunk_length for x in estimates}) > 1:
        lines.append("The policies' chunks differ in length, and comparisons across lengths are less reliable.")
    return "\n".join(lines)


def rank(arguments: list[str]) -> None:
    options = parse_into([word for word in arguments if is_option(word, Options)], Options)
    paths = [Path(os.path.expanduser(word)) for word in arguments if not is_option(word, Options)]
    if not paths:
        raise InputError("Give runs, folders that hold them, or kept checkpoints. --help lists the options.")
    folder, names = Path(options.out).expanduser(), ("ranking.csv", "ranking.png")
    replaceable(folder, names, "ranking")
    devices.keep_compiled_code()
    estimates, own_return, discount = estimate(find_candidates(paths, options.kept), options)
    write(folder, dict(zip(names, (as_csv(estimates), as_png(estimates, own_return)), strict=True)), "ranking")
    print(f"{summary(estimates, own_return, discount)}\nWrote {folder / names[0]}, and a figure beside it.")


def main(arguments: list[str]) -> int:
    return run_tool(arguments, rank, __doc__, Options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
