"""The search space and the stored study of `cmlp tune`."""

import pytest

from cmlp_dgl.experiments import tune
from cmlp_dgl.recipes.paper import PaperRecipe
from cmlp_dgl.training.defaults import PAPER_STUDENT, Row
from cmlp_dgl.training.loop import DivergedError
from tests.support import make_small_graph, run_cli, run_cli_json, save_arrays


def build_command(*flags):
    path = save_arrays("graph.npz", make_small_graph(150))
    return ("tune", "--dataset", path, "--epochs=1", "--trials=1", *flags)


def test_tune_omits_the_edge_loss_if_the_teachers_find_the_graph_useless(monkeypatch):
    stack = "cmlp_dgl.teachers.stacking.TeacherStack"
    monkeypatch.setattr(f"{stack}.compute_cross_validation_loss", lambda self, names: 1.0)
    settings = run_cli_json(*build_command("--teachers=far"))["settings"]
    assert "dropout" in settings
    assert not {"alpha", "hops"} & settings.keys()


def test_tune_starts_from_the_nearest_value_to_a_default_outside_the_range(monkeypatch):
    monkeypatch.setattr(PaperRecipe, "settings_table", [*PAPER_STUDENT, Row("", tau=0.1)])
    assert run_cli_json(*build_command("--recipe=paper"))["settings"]["tau"] == 0.4


def test_tune_rejects_the_config_of_a_run_because_it_fixes_every_setting(trained):
    command = build_command("--config", trained.run.path / "config.toml")
    assert "unset some of depth, dropout" in run_cli(*command, expect_failure=True).stderr


def test_tune_rejects_a_search_of_only_the_settings_of_a_disabled_edge_loss():
    flags = "--dropout=0.2 --row-length=1 --beta=0 --gamma=0 --learning-rate=0.01 --weight-decay=0"
    command = build_command("--recipe=paper", "--alpha=0", *flags.split())
    message = run_cli(*command, expect_failure=True).stderr
    assert "unset some of dropout, row_length, beta," in message


@pytest.mark.parametrize("invalid_flag", ["--teachers=far", "--learning-rate=1e30"])
def test_failed_search_does_not_block_the_corrected_command(invalid_flag):
    command = build_command("--recipe=paper")
    run_cli(*command, invalid_flag, expect_failure=True)
    assert run_cli_json(*command)["settings"]["dropout"] == pytest.approx(0.35)  # the default


def test_tune_skips_a_finalist_that_diverges_with_another_seed(monkeypatch):
    searched_settings = []

    def train_and_score(recipe, settings, seed, trial=None):
        if trial:
            searched_settings.append(settings)
        elif settings == searched_settings[0]:
            raise DivergedError
        return -searched_settings.index(settings)

    monkeypatch.setattr(tune, "_train_and_score", train_and_score)
    result = run_cli_json(*build_command("--recipe=paper", "--trials=5"))
    assert result["settings"]["dropout"] == pytest.approx(searched_settings[1]["dropout"], abs=0.01)
