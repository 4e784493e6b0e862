"""The panel's runner and the counter of launches."""

import json
from pathlib import Path

import h100
import problems
import pytest
import run as panel


def test_the_panel_trains_a_default_scores_it_and_does_not_repeat_it(monkeypatch, capsys):
    small = problems.Problem("tiny", "held-out", "mixed", "problems:Slider-v0", 300, problems.sloppy_slider, 2000)
    monkeypatch.setattr(panel, "PROBLEMS", [small, small._replace(name="real", source="datasets/x.npz")])
    for _ in range(2):
        panel.run_panel(["scripts=rebrac", "episodes=5", "out=out"])
    (line,) = Path("out/results.jsonl").read_text().splitlines()
    value, logged = json.loads(line)["return"], panel.data_return(Path("out/tiny.npz"))
    assert -8e6 < logged < value < 0
    assert capsys.readouterr().out.endswith(f"| tiny | mixed | 300 | {logged:.4g} | {value:.4g} |\n\n")


PROGRAM = """
%kernel (x: f32[]) -> f32[] {
  ROOT %x = f32[] parameter(0)
}
%test (x: f32[]) -> pred[] {
  ROOT %less = pred[] fusion(%x), calls=%kernel
}
%step (x: f32[]) -> f32[] {
  %a = f32[] fusion(%x), calls=%kernel
  %b = f32[] custom-call(%x), custom_call_target="product"
  ROOT %c = f32[] fusion(%a, %b), calls=%kernel
}
ENTRY %main (x: f32[]) -> f32[] {
  ROOT %loop = f32[] while(%x), condition=%test, body=%stepTRIPS
}
"""


@pytest.mark.parametrize(
    ("trips", "expected"),
    [(', backend_config={"known_trip_count":{"n":"5"}}', (15, 10, 0)), ("", (4, 3, 1))],
)
def test_launches_chains_and_waits_of_a_small_program(trips, expected):
    counts = h100.count(PROGRAM.replace("TRIPS", trips))
    assert (counts["launches"], counts["chain"], counts["waits"]) == expected
