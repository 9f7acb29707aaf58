"""The text of a regression's metrics and range."""

from types import SimpleNamespace

from cmlp_dgl.metrics.decision_rule import describe_decision_rule
from cmlp_dgl.metrics.formatting import METRICS
from runtime.modelfile.regression_head import RegressionHead


def test_large_errors_have_no_exponent():
    metric = METRICS["mae"]
    assert metric.format_interval([99_999.7, 408_150.2]) == "100,000 to 408,150"
    assert metric.format_bare(408_150.2, "+") == "+408,150"
    assert metric.format_value(1.5e-12) == "1.5e-12"


def test_range_of_large_labels_has_all_integer_digits():
    head = RegressionHead(edges=[1.7e9 - 5, 1.7e9 + 5])
    description = describe_decision_rule(SimpleNamespace(head=head))
    assert description.endswith("from 1,699,999,995 to 1,700,000,005")
