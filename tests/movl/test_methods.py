import pytest

from toolkit.workflows.report import write_report
from toolkit.workflows.train_movl import train_movl


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        (
            {"alpha": 0.5},
            ["MoVL (Tian et al. 2024)", "32 × 32", "learned offset", "weight of 0.5", "whitened"],
            ["padded", "The loss was cross-entropy."],
        ),
        (
            {"preset": "paper", "loss": "ce"},
            ["shrunk to fit", "a border of 4 pixels, padded", "The loss was cross-entropy."],
            ["offset", "discrepancy", "whitened", "L2", "augmented"],
        ),
        ({"strategy": "lp"}, ["A linear probe", "penalty of 10"], ["The prompt", "augmented"]),
        ({"strategy": "vp"}, ["classifier, by frequency", "augmented"], ["whitened", "L2"]),
        ({"strategy": "lp-mix"}, ["first 2 epochs", "In the second phase"], ["by frequency"]),
        ({"strategy": "full"}, ["fine-tuned", "rate of 0.0005"], ["frozen", "whitened"]),
    ],
)
def test_a_report_states_the_methods_of_its_own_run(
    tmp_path, colours, settings, changes, said, unsaid
):
    metrics = train_movl(colours, tmp_path / "run", settings=settings(**changes))
    write_report(tmp_path / "run", page := tmp_path / "report.html")
    text = page.read_text().rpartition("For a Methods section")[2].partition("</p>")[0]
    always = [
        "backbone resnet18",
        "4 epochs in batches of 8",
        "predefined. There were 36 training, 12 validation and 12 test images",
        f"Epoch {metrics['best_epoch']} was chosen",
        "bootstrap samples of images",
    ]
    assert [phrase for phrase in said + always if phrase not in text] == []
    assert [phrase for phrase in unsaid if phrase in text] == []
