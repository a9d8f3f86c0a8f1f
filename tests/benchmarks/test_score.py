"""Scores small runs whose results are known."""

import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "score.py"))["main"]


@pytest.fixture
def score(tmp_path, capsys):
    def score(card, rows, *options):
        header = "workload,tokens,contender,us,floor_us,error,eager_us,peak_mb,sustained_us"
        (tmp_path / "run.csv").write_text("\n".join([f"# NVIDIA {card}", header, *(f"{row},1,0," for row in rows)]))
        main([str(tmp_path / "run.csv"), *options])
        return capsys.readouterr().out

    return score


def test_each_cell_is_held_against_its_fastest_peer(score):
    rows = ["a,1,ours,10,5,0.01", "a,1,slow,90,5,0.01", "a,1,fast,40,5,0.01", "a,1,ours:triton,1,5,0.01"]
    rows += ["a,2,ours,10,2,0.01", "a,2,slow,10,2,0.01"]
    assert "2 of 2 cells: geomean 2.00, worst 1.00" in score("H200", rows)
    assert "2 of 2 cells: geomean 3.00, worst 1.00" in score("H200", rows, "--peer", "slow")
    assert "| a | 4.00 | 1.00 |" in score("H200", rows, "--markdown")
    assert "geomean 3.16, worst 5.00 times the floor" in score("H200", rows, "--cliffs")


def test_in_joined_runs_a_peer_is_held_against_our_time_beside_it(score):
    rows = ["a,1,ours,10,5,0.01", "a,1,first,20,5,0.01", "# NVIDIA H200", "a,1,ours,5,5,0.01", "a,1,second,15,5,0.01"]
    assert "1 of 1 cells: geomean 2.00" in score("H200", rows)
    assert "1 of 1 cells: geomean 3.00" in score("H200", rows, "--peer", "second")


@pytest.mark.parametrize("error", ["0.013", "nan"])
def test_a_cell_that_is_too_far_off_does_not_count(score, error):
    rows = [f"a,1,ours,1,1,{error}", "a,1,peer,9,1,0.01", "a,2,ours,1,1,0.011", "a,2,peer,2,1,0.01"]
    printed = score("H200", rows)
    assert f"not counted: error {error}" in printed and "1 of 2 cells: geomean 2.00" in printed


def test_a_peer_with_coarse_sums_excuses_no_error(score):
    rows = ["a,1,ours,1,1,0.02", "a,1,peer,9,1,0.01", "a,1,flashinfer_colonels,2,1,0.03"]
    rows += ["a,2,ours,1,1,0.01", "a,2,peer,9,1,0.01", "a,2,flashinfer_colonels,2,1,0.03"]
    printed = score("H200", rows)
    assert "not counted: error 0.02" in printed and "1 of 2 cells: geomean 2.00" in printed


def test_recorded_peers_count_only_on_their_card_and_where_they_did_not_run(score):
    ours = ["mixtral-tp2-bf16,1,ours,100,100,0.002"]
    assert "geomean 1.31" in score("H100", ours, "--peer", "sglang_triton")
    live = [*ours, "mixtral-tp2-bf16,1,sglang_triton,200,100,0.004"]
    assert "geomean 2.00" in score("H100", live, "--peer", "sglang_triton")
    with pytest.raises(SystemExit, match="no cell"):
        score("H200", ours)


def test_it_says_where_the_fastest_peer_did_not_run(score):
    ours = [f"mixtral-tp2-bf16,{tokens},ours,100,100,0.002" for tokens in (1, 16)]
    live = [f"mixtral-tp2-bf16,{tokens},sglang_triton,50,100,0.004" for tokens in (1, 16)]
    assert "in 1 of them, the fastest peer did not run" in score("H100", [*ours, live[0]])
    assert "did not run" not in score("H100", [*ours, *live])
